"""Forward passes over a micro-batch: token log-probabilities, a classifier's scores, a critic's values.

`model` is always a plain transformers model. Every result is fp32, whatever the model's dtype.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from workbench.memory.workload import CHUNK_LOGITS
from workbench.nn import early_gradient
from workbench.nn.attention import packed_masks
from workbench.nn.batches import MicroBatch
from workbench.nn.head import Headless, without_head
from workbench.nn.row_blocks import read_in_blocks
from workbench.nn.stateful import separate_sequences

T = TypeVar("T")


class Predictions(NamedTuple):
    """What a language model says at each of a micro-batch's loss positions."""

    log_probs: torch.Tensor
    """The log-probability of the next token."""
    entropy: torch.Tensor
    """The entropy of the next-token distribution, with no gradient. Empty unless it was asked for."""
    router_loss: torch.Tensor | None = None
    """A mixture of experts' load-balancing loss times its coefficient, if its config asks for one."""


class Reading(NamedTuple):
    """What to compute from a language model's logits at a micro-batch's loss positions."""

    read: Callable[[torch.Tensor, torch.Tensor], list[torch.Tensor]]
    """Is given some rows of the logits and the same rows of `beside`. Each result has a value for each."""
    beside: torch.Tensor
    chunk_divisor: int = 1
    """How many times smaller than usual a chunk has to be."""
    foreseen: float | torch.Tensor | None = None
    """The gradient that the backward pass will give each value of the first result, if that is known."""


def as_forward_of(
    module: torch.nn.Module, call: Callable[..., T], compute: Callable[..., T], *inputs: Any
) -> T:
    """Return `call(*inputs)`, during which the module's next `forward` is replaced by `compute`.

    `call` is the module itself or an engine around it. ZeRO-3 gathers a module's weights in hooks around
    `forward`, so this is how other code gets to use those weights.
    """

    def once(*arguments: Any) -> T:
        del module.forward  # so that `compute` can call the real one
        return compute(*arguments)

    module.forward = once
    return call(*inputs)


def _log_probs_and_entropy(
    logits: torch.Tensor, targets: torch.Tensor, temperature: float, with_entropy: bool
) -> list[torch.Tensor]:
    """log p = log_softmax(logits / temperature) at each target, and H = -sum(p log p), both in fp32."""
    logits = logits.float()
    if temperature != 1:
        logits = logits / temperature
    log_probs = logits.log_softmax(-1)
    entropy = torch.special.entr(log_probs.detach().exp()).sum(-1) if with_entropy else logits.new_empty(0)
    return [log_probs.gather(-1, targets[:, None])[:, 0], entropy]


def _most_on_any_rank(count: int, module: torch.nn.Module, device: torch.device) -> int:
    """How often to call a module that this rank needs `count` times. Under ZeRO-3 all ranks must agree."""
    is_sharded = any(hasattr(weight, "ds_id") for weight in module.parameters())
    if not is_sharded or dist.get_world_size() == 1:
        return count
    most = torch.tensor(count, device=device)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return int(most)


@contextmanager
def _inputs(model: Any, batch: MicroBatch) -> Iterator[dict[str, Any]]:
    """Yield the model's keyword arguments. Within this context it keeps packed sequences apart."""
    if not batch.is_packed:
        yield batch.inputs
        return
    inputs, lengths = dict(batch.inputs), batch.inputs["packed_lengths"]
    whole = inputs.get("packed_whole")
    if layers := separate_sequences(model):
        assert not whole, "the self-check lets no model with such layers share a prefix"
        inputs["packed_calls"] = _most_on_any_rank(len(lengths), layers[0], batch.targets.device)
    with packed_masks(whole.lengths if whole else lengths):
        yield inputs


def _hidden_states(model: Any, batch: MicroBatch) -> torch.Tensor:
    """The input of the model's head, one row for each position."""
    with _inputs(model, batch) as inputs:
        return model.base_model(**inputs, use_cache=False).last_hidden_state.flatten(0, 1)


def _router_loss(model: Any, output: Any) -> torch.Tensor | None:
    if not torch.is_tensor(getattr(output, "aux_loss", None)):
        return None
    return getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0) * output.aux_loss.float()


def _in_chunks(
    head: Any, headless: Headless, batch: MicroBatch, reading: Reading, is_watched: bool
) -> list[torch.Tensor]:
    """Apply the head at the loss positions, a chunk at a time."""
    after_head = headless.after_head
    has_adapter = next(head.children(), None) is not None  # which may have dropout, and has ZeRO-3's hooks
    size = max(CHUNK_LOGITS[batch.targets.device.type] // reading.chunk_divisor // head.out_features, 1)
    if not batch.is_packed and not has_adapter and len(headless.hidden) <= size:
        # It all fits in one chunk. A product's last bits depend on its shape, and this is transformers' own.
        logits = after_head(head(headless.hidden))[batch.loss_positions]
        return reading.read(logits, reading.beside)

    def one_chunk(states: torch.Tensor, beside: torch.Tensor) -> list[torch.Tensor]:
        logits = head(states) if is_watched else head.forward(states)
        return reading.read(after_head(logits), beside)

    def all_chunks(states: torch.Tensor) -> list[torch.Tensor]:
        # The backward pass may recompute every chunk but the last, so the short chunk goes first.
        first_size = len(states) % size or size
        cuts = list(range(first_size, len(states), size))
        if cuts and reading.foreseen is not None and early_gradient.suits(head, states):
            return early_gradient.read_chunks(
                head,
                states,
                cuts,
                lambda logits, beside: reading.read(after_head(logits), beside),
                reading.beside,
                states.new_ones(len(states), dtype=torch.float32) * reading.foreseen,
            )
        if has_adapter:
            cuts = [0] * (_most_on_any_rank(len(cuts), head, states.device) - len(cuts)) + cuts
        *early, last = zip(states.tensor_split(cuts), reading.beside.tensor_split(cuts), strict=True)
        results = [
            checkpoint(one_chunk, *chunk, use_reentrant=False, preserve_rng_state=has_adapter)
            for chunk in early
        ]
        results.append(one_chunk(*last))
        return [torch.cat(column) for column in zip(*results, strict=True)]

    states = headless.hidden[batch.loss_positions]
    return all_chunks(states) if is_watched else as_forward_of(head, head, all_chunks, states)


def up_to_head(model: Any, batch: MicroBatch, chunked: bool) -> tuple[Headless | None, Any]:
    """Run a language model without its head if `chunked` and it can be, or else whole. Add its output."""
    with _inputs(model, batch) as inputs:
        headless = without_head(model, inputs) if chunked else None
        return headless, headless.output if headless else model.forward(**inputs, use_cache=False)


def read_logits(
    model: Any, batch: MicroBatch, reading: Reading, chunked: bool, is_watched: bool
) -> tuple[list[torch.Tensor], Any]:
    """Return the results of `reading`, and the model's own output. `predict` explains the last two."""
    headless, output = up_to_head(model, batch, chunked)
    if headless:
        return _in_chunks(model.get_output_embeddings(), headless, batch, reading, is_watched), output
    return reading.read(output.logits.flatten(0, 1)[batch.loss_positions], reading.beside), output


def predict(
    model: Any,
    batch: MicroBatch,
    temperature: float = 1.0,
    entropy: bool = False,
    chunked: bool = True,
    is_watched: bool = False,
    foreseen: float | torch.Tensor | None = None,
) -> Predictions:
    """Compute the log-probability of every token in the loss mask.

    The logits are computed only at the loss positions, a chunk at a time, so no more than a chunk of the
    tokens-by-vocabulary matrix exists. With `chunked=False` the model's own forward computes all of it. With
    `is_watched` each chunk is a call of the head, so that forward hooks see its logits. ZeRO-3 forbids that.
    `foreseen` is the gradient that the log-probabilities are going to get, which spares recomputing chunks.
    """
    read = partial(_log_probs_and_entropy, temperature=temperature, with_entropy=entropy)
    in_blocks = partial(read_in_blocks, read, partial(read, with_entropy=False))
    reading = Reading(in_blocks, batch.targets, foreseen=foreseen)
    (log_probs, entropies), output = read_logits(model, batch, reading, chunked, is_watched)
    return Predictions(log_probs, entropies, _router_loss(model, output))


def scores(model: Any, batch: MicroBatch) -> torch.Tensor:
    """Compute a classifier's logits, a row for each sequence. A decoder's are read at the last real token."""
    if not hasattr(model, "score"):  # an encoder, which pools in its own way
        return model.forward(**batch.inputs).logits[: len(batch.last_positions)].float()
    return model.score(_hidden_states(model, batch)[batch.last_positions]).float()


def log_odds(logits: torch.Tensor, class_index: int) -> torch.Tensor:
    """Compute log(p / (1 - p)) of one class from a classifier's logits. A single logit is that already."""
    if logits.shape[1] == 1:
        return logits[:, 0]
    others = torch.cat([logits[:, :class_index], logits[:, class_index + 1 :]], 1)
    return logits[:, class_index] - others.logsumexp(1)


def values(model: Any, batch: MicroBatch) -> torch.Tensor:
    """Compute a critic's value at each loss position, that is, just before each token of a completion."""
    return model.score(_hidden_states(model, batch)[batch.loss_positions]).float()[:, 0]
