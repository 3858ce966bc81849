"""Samples completions from a model's own next-token distribution.

The model's generation_config is ignored. With its top-k or repetition penalty, the completions would not be
samples of the policy whose log-probabilities are then trained.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from workbench.nn import kv_cache
from workbench.nn.completion import Completion
from workbench.nn.decoding import ModelCall, PaddedBatch, RefilledBatch

__all__ = ["Completion", "sample", "sample_in_passes"]

_NOT_FINITE = -1
"""Takes the place of a token where the logits hold NaN or infinity."""


def _next_tokens(
    call: ModelCall, logits: torch.Tensor, completions: Sequence[Completion | None], temperature: float
) -> torch.Tensor:
    """Pick one token from each row of `logits`. They stay on the device."""
    generators = [completion and completion.random for completion in completions]
    if any(generators):
        # Inverse transform sampling: take the first token whose cumulative probability exceeds a uniform
        # number. The sum is in float64, since in fp32 rare tokens late in the vocabulary would add nothing.
        cumulative = (logits.float() / temperature).softmax(-1).cumsum(-1, dtype=torch.float64)
        uniform = call.on_device([[random.random_sample() if random else 0.0] for random in generators])
        tokens = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)[:, 0]
    else:
        tokens = logits.argmax(-1)
    return tokens.where(logits.amax(-1).isfinite(), _NOT_FINITE)


def _append(completion: Completion, token: int, stop_token_ids: Collection[int]) -> None:
    completion.is_finite = token != _NOT_FINITE
    completion.stopped = token in stop_token_ids
    completion.tokens.append(token if completion.is_finite else 0)


@torch.no_grad()
def sample_in_passes(
    model: Any,
    completions: Sequence[Completion],
    stop_token_ids: Collection[int],
    device: torch.device,
    temperature: float = 1.0,
    run: Callable[[Callable[[], Any]], Any] = lambda compute: compute(),
    on_any_rank: Callable[[bool], torch.Tensor | bool] | None = None,
    cached: bool = True,
    batch_size: int | None = None,
) -> Iterator[None]:
    """Fill in the tokens of `completions`, which must be all greedy or all random. Yield after each pass.

    At most `batch_size` are under way at a time. Equal prompts are read once. With `cached=False` there is no
    KV cache, which is slow. The host waits for the device once in each forward pass, to learn the tokens.

    `run` and `on_any_rank` are for DeepSpeed. `run` carries out a forward pass inside the engine. While
    ZeRO-3 keeps the weights sharded, every pass needs all ranks, so one that is done runs idle ones.
    `on_any_rank` is told whether this rank may need another pass, and says whether any rank may. An answer on
    the device costs no further wait.
    """
    call = ModelCall(model, device, run)
    completions = [completion for completion in completions if not completion.is_done]
    size = min(batch_size or len(completions), len(completions)) or 1
    batch: RefilledBatch | PaddedBatch
    if completions and cached and kv_cache.can_serve(model):
        batch = RefilledBatch(call, completions, size)
    else:
        batch = PaddedBatch(call, completions, size, cached)
    unfinished, is_needed = len(completions), on_any_rank is not None
    while unfinished or is_needed:
        if unfinished:
            logits, owners = batch.advance()
        else:
            logits, owners = call.logits(None, input_ids=call.on_device([[0]]), use_cache=False)[0], [None]
        tokens = _next_tokens(call, logits, owners, temperature)
        if on_any_rank:  # the answer is read with the tokens, so it cannot wait to see which are stop tokens
            at_limit = sum(len(each.tokens) + 1 == each.max_tokens for each in owners if each)
            may_go_on = torch.as_tensor(on_any_rank(unfinished > at_limit), device=device)
            *chosen, is_needed = torch.cat([tokens, may_go_on.view(1)]).tolist()
        else:
            chosen = tokens.tolist()
        for row, (completion, token) in enumerate(zip(owners, chosen, strict=True)):
            if completion:
                _append(completion, token, stop_token_ids)
                unfinished -= completion.is_done
                if completion.log_probs is not None:
                    log_probs = (logits[row].float() / temperature).log_softmax(-1)
                    completion.log_probs.append(float(log_probs[token]))
        del logits  # or two passes' logits would exist at once
        yield


def sample(*arguments: Any, **options: Any) -> None:
    """Run `sample_in_passes` to its end."""
    for _ in sample_in_passes(*arguments, **options):
        pass
