"""Samples completions from a model's own next-token distribution.

The model's generation_config is ignored. With its top-k or repetition penalty, the completions would not be
samples of the policy whose log-probabilities are then trained.
"""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

_NOT_FINITE = -1
"""Takes the place of a token where the logits hold NaN or infinity."""


@dataclass
class Completion:
    """A prompt and, once `sample` has run, the tokens that follow it."""

    prompt: np.ndarray
    max_tokens: int
    random: np.random.RandomState | None = None
    """Its own generator, so that it does not depend on the batch or the ranks. None: greedy decoding."""
    tokens: list[int] = field(default_factory=list)
    """The sampled tokens, with the stop token if one came."""
    stopped: bool = False
    """Whether it ended with a stop token."""
    is_finite: bool = True
    """False if it ended because the logits were not finite. Its last token is then a placeholder."""
    log_probs: list[float] | None = None
    """If it starts as a list, it gets the log-probability with which each token was drawn."""

    @property
    def is_done(self) -> bool:
        """Whether sampling has ended, for any reason."""
        return self.stopped or not self.is_finite or len(self.tokens) >= self.max_tokens

    @property
    def text_tokens(self) -> list[int]:
        """The tokens to decode: all but a final stop token or placeholder."""
        if self.stopped or not self.is_finite:
            return self.tokens[:-1]
        return self.tokens


def _next_tokens(logits: torch.Tensor, completions: Sequence[Completion], temperature: float) -> list[int]:
    """Pick one token for each completion, from its row of `logits`."""
    generators = [completion.random for completion in completions if completion.random]
    if generators:
        # Inverse transform sampling: take the first token whose cumulative probability exceeds a uniform
        # number. The sum is in float64, since in fp32 rare tokens late in the vocabulary would add nothing.
        cumulative = (logits.float() / temperature).softmax(-1).cumsum(-1, dtype=torch.float64)
        uniform = cumulative.new_tensor([[generator.random_sample()] for generator in generators])
        tokens = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)[:, 0]
    else:
        tokens = logits.argmax(-1)
    chosen = tokens.where(logits.amax(-1).isfinite(), _NOT_FINITE).tolist()
    for row, (completion, token) in enumerate(zip(completions, chosen, strict=True)):
        if completion.log_probs is not None:
            completion.log_probs.append(float((logits[row].float() / temperature).log_softmax(-1)[token]))
    return chosen


def _left_padded(prompts: Sequence[np.ndarray], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the ids and the attention mask, with every prompt ending in the last column."""
    lengths = np.array([len(prompt) for prompt in prompts])
    mask = np.arange(lengths.max())[::-1] < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(prompts)
    return torch.from_numpy(ids).to(device), torch.from_numpy(mask).to(device)


class _CachedForward:
    """Calls a model for its next-token logits, with whichever arguments that model accepts."""

    def __init__(self, model: Any, run: Callable[[Callable[[], Any]], Any]) -> None:
        self.model = model
        self.run = run
        self.accepted = inspect.signature(model.forward).parameters
        # The name differs between versions of transformers.
        self.cache_name = "cache" if "cache" in self.accepted else "past_key_values"

    def __call__(self, ids: torch.Tensor, mask: torch.Tensor, cache: Any) -> tuple[torch.Tensor, Any]:
        """Return the logits after each row, and the KV cache. With a cache, only the last column is new."""
        new = slice(None) if cache is None else slice(-1, None)
        inputs: dict[str, Any] = {"input_ids": ids[:, new], "attention_mask": mask, "use_cache": True}
        if "position_ids" in self.accepted:
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, new]
        if "logits_to_keep" in self.accepted:
            inputs["logits_to_keep"] = 1
        if getattr(self.model.config, "output_router_logits", False):
            inputs["output_router_logits"] = False  # a mixture of experts' router loss fails with a cache
        if cache is not None:
            inputs[self.cache_name] = cache
        output = self.run(lambda: self.model.forward(**inputs))
        return output.logits[:, -1], output.get(self.cache_name)


class _UncachedForward(_CachedForward):
    """Reads every row anew and padded on the right, as a training pass does."""

    def __call__(self, ids: torch.Tensor, mask: torch.Tensor, cache: Any) -> tuple[torch.Tensor, Any]:
        right_mask = mask.flip(1)
        right_ids = torch.zeros_like(ids).masked_scatter(right_mask, ids[mask])
        inputs: dict[str, Any] = {"input_ids": right_ids, "attention_mask": right_mask, "use_cache": False}
        columns = mask.sum(1) - 1
        if "logits_to_keep" in self.accepted:
            inputs["logits_to_keep"], columns = columns.unique(return_inverse=True)
        logits = self.run(lambda: self.model.forward(**inputs)).logits
        return logits[torch.arange(len(ids), device=ids.device), columns], None


@torch.no_grad()
def sample(
    model: Any,
    completions: Sequence[Completion],
    stop_token_ids: Collection[int],
    device: torch.device,
    temperature: float = 1.0,
    run: Callable[[Callable[[], Any]], Any] = lambda compute: compute(),
    on_any_rank: Callable[[bool], bool] = bool,
    cached: bool = True,
) -> None:
    """Fill in the tokens of `completions`, which must be all greedy or all random.

    Equal prompts are read once, and a finished completion leaves the batch. With `cached=False` there is no
    KV cache, which is slow.

    `run` and `on_any_rank` are for DeepSpeed. `run` carries out a forward pass inside the engine.
    `on_any_rank` is told whether this rank has an unfinished completion, and says whether any rank has.
    Under ZeRO-3 every forward pass needs all ranks, so a rank that is done keeps running dummy ones.
    """
    forward = (_CachedForward if cached else _UncachedForward)(model, run)
    active = list(completions)
    prompts = {completion.prompt.tobytes(): completion.prompt for completion in active}
    row_of_prompt = {key: row for row, key in enumerate(prompts)}
    rows = [row_of_prompt[completion.prompt.tobytes()] for completion in active]  # of `ids`, for each active
    cache = None
    if active:
        ids, mask = _left_padded(list(prompts.values()), device)
    while on_any_rank(bool(active)):
        if not active:
            forward(*_left_padded([np.zeros(1, np.int64)], device), None)
            continue
        logits, cache = forward(ids, mask, cache)
        for completion, token in zip(active, _next_tokens(logits[rows], active, temperature), strict=True):
            completion.is_finite = token != _NOT_FINITE
            completion.stopped = token in stop_token_ids
            completion.tokens.append(token if completion.is_finite else 0)
        kept_rows = [row for row, completion in zip(rows, active, strict=True) if not completion.is_done]
        active = [completion for completion in active if not completion.is_done]
        if not active:
            continue
        # This drops the finished rows. After the first token it also copies each shared prompt's row.
        if cache is not None and kept_rows != list(range(len(ids))):
            cache.reorder_cache(torch.tensor(kept_rows, device=device))
        newest = torch.tensor([completion.tokens[-1:] for completion in active], device=device)
        ids = torch.cat([ids[kept_rows], newest], 1)
        mask = torch.cat([mask[kept_rows], torch.ones_like(newest, dtype=torch.bool)], 1)
        rows = list(range(len(active)))
