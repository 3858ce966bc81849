"""Forward passes over a micro-batch: token log-probabilities, a classifier's scores, a critic's values.

`model` is always a plain transformers model. Every result is fp32, whatever the model's dtype.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.checkpoint import checkpoint

from workbench.memory.workload import CHUNK_LOGITS
from workbench.nn.batches import MicroBatch

T = TypeVar("T")


class Predictions(NamedTuple):
    """What a language model says at each of a micro-batch's loss positions."""

    log_probs: torch.Tensor
    """The log-probability of the next token."""
    entropy: torch.Tensor
    """The entropy of the next-token distribution, with no gradient. Empty unless it was asked for."""
    router_loss: torch.Tensor | None = None
    """A mixture of experts' load-balancing loss times its coefficient, if its config asks for one."""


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


def _hidden_states(model: Any, batch: MicroBatch) -> torch.Tensor:
    """The input of the model's head, one row for each position."""
    return model.base_model(**batch.inputs, use_cache=False).last_hidden_state.flatten(0, 1)


def _predict_padded(model: Any, batch: MicroBatch, temperature: float, entropy: bool) -> Predictions:
    """Go through the model's own forward, which may do more to the logits than apply the head."""
    output = model.forward(**batch.inputs, use_cache=False)
    logits = output.logits.flatten(0, 1)[batch.loss_positions]
    router_loss = None
    if torch.is_tensor(getattr(output, "aux_loss", None)):
        router_loss = getattr(model.config, "router_aux_loss_coef", 0.0) * output.aux_loss.float()
    log_probs, entropies = _log_probs_and_entropy(logits, batch.targets, temperature, entropy)
    return Predictions(log_probs, entropies, router_loss)


def predict(
    model: Any, batch: MicroBatch, temperature: float = 1.0, entropy: bool = False, chunked: bool = True
) -> Predictions:
    """Compute the log-probability of every token in the loss mask.

    For a packed micro-batch the logits are computed only at the loss positions, a chunk at a time, so the
    full tokens-by-vocabulary matrix never exists. With `chunked=False` the head is called once in the
    ordinary way, so that forward hooks on it see the logits.
    """
    if not batch.is_packed:
        return _predict_padded(model, batch, temperature, entropy)
    head = model.get_output_embeddings()
    hidden = _hidden_states(model, batch)[batch.loss_positions]
    if not chunked:
        log_probs, entropies = _log_probs_and_entropy(head(hidden), batch.targets, temperature, entropy)
        return Predictions(log_probs, entropies)

    def one_chunk(states: torch.Tensor, targets: torch.Tensor) -> list[torch.Tensor]:
        return _log_probs_and_entropy(head.forward(states), targets, temperature, entropy)

    def all_chunks(states: torch.Tensor) -> list[torch.Tensor]:
        size = max(CHUNK_LOGITS[states.device.type] // model.config.vocab_size, 1)
        # The backward pass recomputes every chunk but the last, so the short chunk goes first.
        first_size = len(states) % size or size
        cuts = list(range(first_size, len(states), size))
        *early, last = zip(states.tensor_split(cuts), batch.targets.tensor_split(cuts), strict=True)
        results = [
            checkpoint(one_chunk, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in early
        ]
        results.append(one_chunk(*last))
        return [torch.cat(column) for column in zip(*results, strict=True)]

    log_probs, entropies = as_forward_of(head, head, all_chunks, hidden)
    return Predictions(log_probs, entropies)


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
