"""What the objectives read off a Hugging Face model. Every result is fp32, whatever the model's dtype."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.checkpoint import checkpoint

from workbench.memory.workload import CHUNK_LOGITS
from workbench.nn.batches import MicroBatch

T = TypeVar("T")


class Predictions(NamedTuple):
    log_probs: torch.Tensor
    """Of each label."""
    entropy: torch.Tensor
    """At each label, with no gradient; empty unless it was asked for."""
    router_loss: torch.Tensor | None = None
    """A mixture of experts' own penalty, with its coefficient, if its configuration asks for one."""


def as_forward_of(
    module: torch.nn.Module, call: Callable[..., T], compute: Callable[..., T], *inputs: Any
) -> T:
    """`call` runs the module with `compute` as its forward, so that ZeRO-3's hooks gather its weights."""

    def once(*arguments: Any) -> T:
        del module.forward
        return compute(*arguments)

    module.forward = once
    return call(*inputs)


def _read(
    logits: torch.Tensor, targets: torch.Tensor, temperature: float, entropy: bool
) -> list[torch.Tensor]:
    wide = logits.float()
    everything = (wide if temperature == 1 else wide / temperature).log_softmax(-1)
    spread = torch.special.entr(everything.detach().exp()).sum(-1) if entropy else wide.new_empty(0)
    return [everything.gather(-1, targets[:, None])[:, 0], spread]


def predict(model: Any, batch: MicroBatch, temperature: float = 1.0, entropy: bool = False) -> Predictions:
    head = model.get_output_embeddings()
    if not batch.is_packed:
        output = model.forward(**batch.inputs, use_cache=False)
        logits = output.logits.flatten(0, 1)[batch.predicting]
        balance = getattr(output, "aux_loss", None)
        coefficient = getattr(model.config, "router_aux_loss_coef", 0.0)
        router_loss = coefficient * balance.float() if torch.is_tensor(balance) else None
        log_probs, spread = _read(logits, batch.targets, temperature, entropy)
        return Predictions(log_probs, spread, router_loss)

    def read(hidden: torch.Tensor, targets: torch.Tensor) -> list[torch.Tensor]:
        return _read(head.forward(hidden), targets, temperature, entropy)

    def in_chunks(hidden: torch.Tensor) -> list[torch.Tensor]:
        size = max(CHUNK_LOGITS[hidden.device.type] // model.config.vocab_size, 1)
        # Only the last chunk's logits are kept for the backward pass, so it is the one that is full.
        cuts = list(range(len(hidden) % size or size, len(hidden), size))
        *early, last = zip(hidden.tensor_split(cuts), batch.targets.tensor_split(cuts), strict=True)
        parts = [checkpoint(read, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in early]
        return [torch.cat(column) for column in zip(*parts, read(*last), strict=True)]

    log_probs, spread = as_forward_of(head, head, in_chunks, _hidden(model, batch)[batch.predicting])
    return Predictions(log_probs, spread)


def _hidden(model: Any, batch: MicroBatch) -> torch.Tensor:
    return model.base_model(**batch.inputs, use_cache=False).last_hidden_state.flatten(0, 1)


def scores(model: Any, batch: MicroBatch) -> torch.Tensor:
    """A classifier's logits, a row for each sequence. A decoder's are read at the last real token."""
    if not hasattr(model, "score"):
        return model.forward(**batch.inputs).logits[: len(batch.last)].float()
    return model.score(_hidden(model, batch)[batch.last]).float()


def log_odds(logits: torch.Tensor, wanted: int) -> torch.Tensor:
    """Of one class against the rest. A single logit is that already."""
    others = torch.cat([logits[:, :wanted], logits[:, wanted + 1 :]], 1)
    return logits[:, wanted] - others.logsumexp(1) if others.shape[1] else logits[:, 0]


def values(model: Any, batch: MicroBatch) -> torch.Tensor:
    """A critic's estimate just before each label."""
    return model.score(_hidden(model, batch)[batch.predicting]).float()[:, 0]
