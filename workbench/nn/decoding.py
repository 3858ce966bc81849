"""Decides what each forward pass of the sampler reads, and keeps the KV cache between passes.

`RefilledBatch` is the fast way. `PaddedBatch` serves every other model, with transformers' own cache or none.
"""

import inspect
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import CacheLayerMixin

from workbench.memory.workload import MAX_SHARED_PREFILL, PREFILL_TOKENS
from workbench.nn.completion import Completion
from workbench.nn.kv_cache import KvCache
from workbench.nn.prefixes import common_length

FIXED_SHAPES = {"cpu": False, "cuda": True}
"""By device, whether every step has the same shapes. On a CPU, an empty seat costs as much as a full one."""
REFILL_SHARE = 8
"""New prompts take a pass of their own, so they wait until one row in this many is free."""

Logits = tuple[torch.Tensor, Sequence[Completion | None]]
"""Rows of next-token logits, and the completion that each row is for, if any."""


class ModelCall:
    """Calls a model with whichever of the sampler's arguments it accepts."""

    def __init__(self, model: Any, device: torch.device, run: Callable[[Callable[[], Any]], Any]) -> None:
        self._model, self._run = model, run
        self.device = device
        self.accepted = inspect.signature(model.forward).parameters
        # The name differs between versions of transformers.
        names = (name for name in ("cache", "cache_params") if name in self.accepted)
        self.cache_name = next(names, "past_key_values")

    def on_device(self, values: Any) -> torch.Tensor:
        """Copy an array or a list from the host, which does not wait for that."""
        return torch.from_numpy(np.array(values, order="C")).to(self.device, non_blocking=True)

    def output(self, **inputs: Any) -> Any:
        """Return all that the model does."""
        if getattr(self._model.config, "output_router_logits", False):
            inputs["output_router_logits"] = False  # a mixture of experts' router loss fails with a cache
        return self._run(lambda: self._model.forward(**inputs))

    def logits(self, kept: torch.Tensor | None, **inputs: Any) -> torch.Tensor:
        """Return the logits at the columns `kept`, or at all."""
        if kept is not None and "logits_to_keep" in self.accepted:
            return self.output(**inputs, logits_to_keep=kept).logits
        logits = self.output(**inputs).logits
        return logits if kept is None else logits[:, kept]


def _by_prompt(completions: Sequence[Completion]) -> list[list[Completion]]:
    groups: dict[bytes, list[Completion]] = {}
    for completion in completions:
        groups.setdefault(completion.prompt.tobytes(), []).append(completion)
    return list(groups.values())


def _most_tokens(completions: Sequence[Completion]) -> int:
    return max(completion.max_tokens for completion in completions)


def _choose_seats(groups: list[list[Completion]]) -> int:
    """Return how many completions of a prompt share a row of the cache.

    They then read the prompt's keys once between them, but also each other's, which are masked. That pays
    while the completions together are at most a few times as long as the prompt.
    """
    size = math.gcd(*map(len, groups))
    most = 4 * sum(len(group[0].prompt) for group in groups) / max(sum(map(_most_tokens, groups)), 1)
    return max((seats for seats in range(2, size + 1) if not size % seats and seats <= most), default=1)


class RefilledBatch:
    """Gives each prompt rows of a `KvCache`, and gives those to the next prompt when it is done."""

    def __init__(self, call: ModelCall, completions: Sequence[Completion], batch_size: int) -> None:
        self._call = call
        self._is_fixed = FIXED_SHAPES[call.device.type]
        groups = [
            group[start : start + batch_size]
            for group in _by_prompt(completions)
            for start in range(0, len(group), batch_size)
        ]
        self._waiting = deque(groups)
        # A GPU spreads its work by row, so there each completion has its own.
        self._seats = seats = 1 if self._is_fixed else _choose_seats(groups)
        self._rows: list[list[Completion]] = [[] for _ in range(batch_size // seats)]
        sizes = [(len(group[0].prompt), _most_tokens(group)) for group in groups]
        columns = max(prompt + seats * new for prompt, new in sizes)
        longest = max(prompt + new for prompt, new in sizes)
        self._cache = KvCache(call.logits, call.device, len(self._rows), seats, columns, longest)

    def advance(self) -> Logits:
        """Run one forward pass: on new prompts if there is room, and else on each completion's last token."""
        free = [number for number, row in enumerate(self._rows) if all(each.is_done for each in row)]
        if self._waiting:
            needed = len(self._waiting[0]) // self._seats
            some = min(len(self._rows) // REFILL_SHARE, len(self._waiting))
            if len(free) >= max(needed, some):
                return self._read_prompts(free)
        elif not self._is_fixed and 4 * len(free) >= len(self._rows):
            kept = np.setdiff1d(np.arange(len(self._rows)), free)
            self._cache.keep_rows(kept)
            self._rows = [self._rows[number] for number in kept]
        return self._read_tokens()

    def _take_groups(self, room: int) -> list[list[Completion]]:
        """Take up to `room` waiting completions, whose prompts fit in one pass."""
        limit = PREFILL_TOKENS[self._call.device.type]
        groups = [self._waiting.popleft()]
        whole = distinct = len(groups[0][0].prompt)
        room -= len(groups[0])
        while self._waiting:
            prompt = self._waiting[0][0].prompt
            room -= len(self._waiting[0])
            whole += len(prompt)
            distinct += len(prompt) - common_length(groups[-1][0].prompt, prompt)
            if room < 0 or distinct > limit or whole > MAX_SHARED_PREFILL * limit:
                break
            groups.append(self._waiting.popleft())
        return groups

    def _read_prompts(self, free: list[int]) -> Logits:
        seats, numbers = self._seats, iter(free)
        groups = self._take_groups(len(free) * seats)
        rows = [[next(numbers) for _ in group[::seats]] for group in groups]
        for group, own in zip(groups, rows, strict=True):
            for index, number in enumerate(own):
                self._rows[number] = group[index * seats : (index + 1) * seats]
        logits = self._cache.read_prompts([group[0].prompt for group in groups], rows)
        copies = np.arange(len(groups)).repeat([len(group) for group in groups])
        return logits[self._call.on_device(copies)], [each for group in groups for each in group]

    def _read_tokens(self) -> Logits:
        active = {
            number * self._seats + seat: completion
            for number, row in enumerate(self._rows)
            for seat, completion in enumerate(row)
            if not completion.is_done
        }
        tokens = [completion.tokens[-1] for completion in active.values()]
        logits = self._cache.read_tokens(np.array(list(active)), tokens, self._is_fixed)
        return logits, [active.get(seat) for seat in (range(len(logits)) if self._is_fixed else active)]


class PaddedBatch:
    """Takes one batch after another, padded on the left. A completion that is done leaves its batch."""

    def __init__(
        self, call: ModelCall, completions: Sequence[Completion], batch_size: int, cached: bool
    ) -> None:
        self._call, self._cached = call, cached
        starts = range(0, len(completions), batch_size)
        self._waiting = deque(completions[start : start + batch_size] for start in starts)
        self._rows: list[list[Completion]] = []
        """The completions of each row of the last pass. They part after their prompt."""
        self._cache: Any = None
        self._width = 0

    def advance(self) -> Logits:
        """Run one forward pass."""
        kept = [(number, each) for number, row in enumerate(self._rows) for each in row if not each.is_done]
        if kept:
            numbers = [number for number, _ in kept]
            if self._cache is not None and numbers != list(range(len(self._rows))):
                self._cache.reorder_cache(self._call.on_device(numbers))
            self._rows, self._width = [[each] for _, each in kept], self._width + 1
        else:
            self._rows, self._cache = _by_prompt(self._waiting.popleft()), None
            self._width = max(len(row[0].prompt) for row in self._rows)
        lengths = np.array([len(row[0].prompt) + len(row[0].tokens) for row in self._rows])
        logits = self._read_left_padded(lengths) if self._cached else self._read_anew(lengths)
        copies = np.arange(len(self._rows)).repeat([len(row) for row in self._rows])
        return logits[self._call.on_device(copies)], [each for row in self._rows for each in row]

    def _inputs(self, is_token: np.ndarray) -> dict[str, Any]:
        """Lay out the rows. On top of a cache, only their last tokens are read."""
        if self._cache is None:
            ids = np.zeros(is_token.shape, np.int64)
            ids[is_token] = np.concatenate([np.append(row[0].prompt, row[0].tokens) for row in self._rows])
        else:
            ids = np.array([row[0].tokens[-1:] for row in self._rows])
        mask: Any = self._call.on_device(is_token)
        mask.has_padding = not is_token.all()  # which `attention.py` reads
        return {"input_ids": self._call.on_device(ids), "attention_mask": mask, "use_cache": self._cached}

    def _read_left_padded(self, lengths: np.ndarray) -> torch.Tensor:
        call = self._call
        positions = lengths[:, None] - np.arange(self._width, 0, -1)
        inputs = self._inputs(positions >= 0)
        if "position_ids" in call.accepted:
            inputs["position_ids"] = call.on_device(positions[:, -inputs["input_ids"].shape[1] :].clip(min=0))
        if "logits_to_keep" in call.accepted:
            inputs["logits_to_keep"] = 1
        if self._cache is not None:
            inputs[call.cache_name] = self._cache
            if not any(isinstance(layer, CacheLayerMixin) for layer in self._cache.layers):
                del inputs[
                    "attention_mask"
                ]  # with no attention, Mamba would apply all of it to the new token
        output = call.output(**inputs)
        self._cache = output.get(call.cache_name)
        return output.logits[:, -1]

    def _read_anew(self, lengths: np.ndarray) -> torch.Tensor:
        """Read every row whole and padded on the right, as a training pass does."""
        call = self._call
        columns, of_row = np.unique(lengths - 1, return_inverse=True)
        inputs = self._inputs(np.arange(self._width) < lengths[:, None])
        logits = call.logits(call.on_device(columns), **inputs)
        return logits[torch.arange(len(lengths), device=call.device), call.on_device(of_row)]
