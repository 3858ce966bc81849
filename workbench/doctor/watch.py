"""What flows through each module in a forward and backward pass, kept in a few kilobytes a tensor."""

import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal

import numpy as np
import torch

Kind = Literal["value", "output", "output_gradient", "input_gradient", "weight_gradient"]
"""A `value` is what a module computes between its children, and hands to one of them."""
FORWARD: tuple[Kind, ...] = ("value", "output")
ROOT = "(model)"


@dataclass(frozen=True)
class TensorReading:
    module: str
    kind: Kind
    count: int
    peak: float
    """The largest magnitude of the whole tensor: not finite if any element is not."""
    sample: np.ndarray | None
    """The same elements of any tensor of this size."""
    norm: float


@lru_cache(maxsize=64)
def _places(count: int, most: int, device: torch.device) -> torch.Tensor:
    if count <= most:
        return torch.arange(count, device=device)
    return torch.randint(count, (most,), generator=torch.Generator().manual_seed(0)).sort().values.to(device)


def _first_tensor(value: Any) -> torch.Tensor | None:
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, tuple | list):
        return _first_tensor(value[0]) if value else None
    return value if torch.is_tensor(value) and value.is_floating_point() and value.numel() else None


class Watch(ExitStack):
    """While it is open, every tensor between modules is read. Weights' gradients are read, then freed."""

    def __init__(self, model: torch.nn.Module, sample_size: int) -> None:
        super().__init__()
        self.sample_size = sample_size
        self.readings: dict[tuple[str, Kind, int], TensorReading] = {}
        """In the order of computation, by a key that is the same in every dtype."""
        self._calls: Counter[tuple[str, Kind]] = Counter()
        self._open: list[str] = []
        for name, module in model.named_modules():
            enter = partial(self._enter, name or ROOT)
            self.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            self.enter_context(module.register_forward_hook(partial(self._leave, name or ROOT)))
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                key = self._key(name.rpartition(".")[0] or ROOT, "weight_gradient")
                self.enter_context(parameter.register_post_accumulate_grad_hook(partial(self._take, key)))

    @property
    def running(self) -> str:
        """The innermost module that has begun and not ended, as after an exception."""
        return self._open[-1] if self._open else ROOT

    def first_not_finite(self, *kinds: Kind, ignoring: frozenset[str] = frozenset()) -> TensorReading | None:
        chosen = (r for r in self.readings.values() if r.kind in kinds and r.module not in ignoring)
        return next((reading for reading in chosen if not math.isfinite(reading.peak)), None)

    def _key(self, module: str, kind: Kind) -> tuple[str, Kind, int]:
        self._calls[module, kind] += 1
        return module, kind, self._calls[module, kind]

    def _read(self, key: tuple[str, Kind, int], tensor: torch.Tensor | None) -> None:
        if tensor is None:
            return
        (module, kind, _), tensor = key, tensor.detach()
        sample, norm = None, 0.0
        if self.sample_size and kind not in ("value", "output_gradient"):
            sample = (
                tensor.take(_places(tensor.numel(), self.sample_size, tensor.device)).float().cpu().numpy()
            )
        if kind == "weight_gradient" and tensor.dtype == torch.float32:
            norm = torch.linalg.vector_norm(tensor).item()
        least, most = tensor.aminmax()
        peak = max(most.item(), -least.item())  # both are NaN if either is
        self.readings[key] = TensorReading(module, kind, tensor.numel(), peak, sample, norm)

    def _enter(self, name: str, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if (given := _first_tensor(args or kwargs.get("hidden_states"))) is not None:
            if self._open:
                self._read(self._key(self.running, "value"), given)
            if given.requires_grad and next(module.children(), None) is None:
                given.register_hook(partial(self._read, self._key(name, "input_gradient")))
        self._open.append(name)

    def _leave(self, name: str, module: torch.nn.Module, args: Any, result: Any) -> None:
        self._open.pop()
        if (output := _first_tensor(result)) is not None:
            self._read(self._key(name, "output"), output)
            if output.requires_grad:
                output.register_hook(partial(self._read, self._key(name, "output_gradient")))

    def _take(self, key: tuple[str, Kind, int], parameter: torch.Tensor) -> None:
        self._read(key, parameter.grad)
        parameter.grad = None
