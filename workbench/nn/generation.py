"""Answers drawn from a model's own distribution. Its generation_config has no say."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch


@dataclass
class Completion:
    prompt: np.ndarray
    most_tokens: int
    random: np.random.RandomState | None = None
    """Its own, so that it does not depend on the batch or the ranks. None: the likeliest token."""
    tokens: list[int] = field(default_factory=list)
    """With the stop token, if it came."""
    stopped: bool = False
    is_finite: bool = True


def _choose(logits: torch.Tensor, answers: Sequence[Completion], temperature: float) -> list[int]:
    """-1 where the logits are not finite."""
    if answers[0].random is None:
        chosen = logits.argmax(-1)
    else:
        # Summed in float64: in fp32 the rare tokens late in the vocabulary would add nothing.
        below = (logits.float() / temperature).softmax(-1).cumsum(-1, dtype=torch.float64)
        draws = below.new_tensor([[answer.random.random_sample()] for answer in answers if answer.random])
        chosen = torch.searchsorted(below, draws * below[:, -1:], right=True)[:, 0]
    return chosen.where(logits.amax(-1).isfinite(), -1).tolist()


def _left_padded(prompts: Sequence[np.ndarray], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    lengths = np.array([len(prompt) for prompt in prompts])
    mask = np.arange(lengths.max())[::-1] < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(prompts)
    return torch.from_numpy(ids).to(device), torch.from_numpy(mask).to(device)


@torch.no_grad()
def sample(
    model: Any,
    answers: Sequence[Completion],
    stop_token_ids: Collection[int],
    device: torch.device,
    temperature: float = 1.0,
    run: Callable[[Callable[[], Any]], Any] = lambda compute: compute(),
    anyone: Callable[[bool], bool] = bool,
) -> None:
    """Fills in the answers. Equal prompts are read once, and a finished answer costs nothing more.

    Under ZeRO-3 every pass needs all ranks, so each goes on while `anyone` has an answer to finish.
    """
    accepted = inspect.signature(model.forward).parameters
    cache_name = "cache" if "cache" in accepted else "past_key_values"  # transformers renamed it
    # A mixture of experts' router loss fails on a cached pass.
    fixed = {"output_router_logits": False} if getattr(model.config, "output_router_logits", False) else {}

    def forward(ids: torch.Tensor, mask: torch.Tensor, cache: Any) -> tuple[torch.Tensor, Any]:
        new = slice(None) if cache is None else slice(-1, None)
        optional: dict[str, Any] = {
            "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, new],
            "logits_to_keep": 1,
        }
        inputs = {name: value for name, value in optional.items() if name in accepted}
        inputs |= {"input_ids": ids[:, new], "attention_mask": mask, "use_cache": True}
        output = run(
            lambda: model.forward(**inputs, **fixed, **({} if cache is None else {cache_name: cache}))
        )
        return output.logits[:, -1], output.get(cache_name)

    active = list(answers)
    prompts = {answer.prompt.tobytes(): answer.prompt for answer in active}
    row_of = {key: row for row, key in enumerate(prompts)}
    rows, cache = [row_of[answer.prompt.tobytes()] for answer in active], None
    if active:
        ids, mask = _left_padded(list(prompts.values()), device)
    while anyone(bool(active)):
        if not active:
            forward(*_left_padded([np.zeros(1, np.int64)], device), None)
            continue
        logits, cache = forward(ids, mask, cache)
        for answer, token in zip(active, _choose(logits[rows], active, temperature), strict=True):
            answer.tokens.append(max(token, 0))
            answer.stopped, answer.is_finite = token in stop_token_ids, token >= 0
        going = [
            n for n, a in enumerate(active) if a.is_finite and not a.stopped and len(a.tokens) < a.most_tokens
        ]
        active, kept = [active[n] for n in going], [rows[n] for n in going]
        if active:
            if cache is not None and kept != list(range(len(ids))):
                cache.reorder_cache(torch.tensor(kept, device=device))
            newest = torch.tensor([answer.tokens[-1:] for answer in active], device=device)
            ids, mask = torch.cat([ids[kept], newest], 1), torch.cat([mask[kept], newest >= 0], 1)
            rows = list(range(len(active)))
