"""Records the tensors that flow between a model's modules in one forward and backward pass.

Only a tensor's peak and a small sample of its elements are kept. That is enough to compare two dtypes without
holding two models, or their activations, in memory.
"""

import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal

import numpy as np
import torch

TensorKind = Literal["intermediate", "output", "output_gradient", "input_gradient", "weight_gradient"]
"""What a tensor is to its module. An `intermediate` is one that the module hands to one of its children,
such as the product that an MLP computes between two of its linear layers."""
ACTIVATIONS: tuple[TensorKind, ...] = ("intermediate", "output")
"""The kinds that the forward pass produces."""
ReadingKey = tuple[str, TensorKind, int]
"""The module, the kind, and which of its tensors of that kind this is. The key is the same in every dtype."""
ROOT = "(model)"
"""The name that stands for the outermost module, which has none."""


@dataclass(frozen=True)
class TensorReading:
    """What is kept of one tensor."""

    module: str
    kind: TensorKind
    count: int
    """The tensor's number of elements."""
    peak: float
    """The largest magnitude in the whole tensor. It is not finite if any element is not."""
    sample: np.ndarray | None
    """Some elements, at indices that depend only on the tensor's size. None if it is not compared."""
    norm: float
    """The exact L2 norm of a weight's gradient in fp32. It is 0 for every other tensor."""


@lru_cache(maxsize=64)
def _sample_indices(count: int, sample_size: int, device: torch.device) -> torch.Tensor:
    if count <= sample_size:
        return torch.arange(count, device=device)
    indices = torch.randint(count, (sample_size,), generator=torch.Generator().manual_seed(0))
    return indices.sort().values.to(device)


def _first_tensor(value: Any) -> torch.Tensor | None:
    """Return the first item of a module's arguments or results, if it is a non-empty float tensor."""
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, tuple | list):
        return _first_tensor(value[0]) if value else None
    if torch.is_tensor(value) and value.is_floating_point() and value.numel():
        return value
    return None


class TensorWatch(ExitStack):
    """A context whose hooks take a reading of every tensor that passes between a model's modules.

    Each weight's gradient is freed as soon as it is read, so the gradients never all exist at once.
    """

    def __init__(self, model: torch.nn.Module, sample_size: int) -> None:
        """`sample_size` is how many elements to keep of each tensor. With 0, only peaks are kept."""
        super().__init__()
        self.sample_size = sample_size
        self.readings: dict[ReadingKey, TensorReading] = {}
        """In the order of computation."""
        self._counts: Counter[tuple[str, TensorKind]] = Counter()
        self._call_stack: list[str] = []
        self._forward_hooks = self.enter_context(ExitStack())
        for name, module in model.named_modules():
            before = partial(self._before_forward, name or ROOT)
            after = partial(self._after_forward, name or ROOT)
            self._forward_hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            self._forward_hooks.enter_context(module.register_forward_hook(after))
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                module_name = name.rpartition(".")[0] or ROOT
                hook = partial(self._read_and_free, self._next_key(module_name, "weight_gradient"))
                self.enter_context(parameter.register_post_accumulate_grad_hook(hook))

    def end_forward(self) -> None:
        """Read no more activations, since the backward pass may compute some of them a second time."""
        self._forward_hooks.close()

    @property
    def running_module(self) -> str:
        """The innermost module whose forward has not returned. After an exception, the one that raised."""
        return self._call_stack[-1] if self._call_stack else ROOT

    def first_not_finite(
        self, *kinds: TensorKind, ignoring: frozenset[str] = frozenset()
    ) -> TensorReading | None:
        """Return the earliest tensor of these kinds with NaN or infinity, outside the modules `ignoring`."""
        for reading in self.readings.values():
            if reading.kind in kinds and reading.module not in ignoring and not math.isfinite(reading.peak):
                return reading
        return None

    def _next_key(self, module: str, kind: TensorKind) -> ReadingKey:
        self._counts[module, kind] += 1
        return module, kind, self._counts[module, kind]

    def _read(self, key: ReadingKey, tensor: torch.Tensor | None) -> None:
        if tensor is None:
            return
        module, kind, _ = key
        tensor = tensor.detach()
        sample = None
        if self.sample_size and kind not in ("intermediate", "output_gradient"):
            indices = _sample_indices(tensor.numel(), self.sample_size, tensor.device)
            sample = tensor.take(indices).float().cpu().numpy()
        norm = 0.0
        if kind == "weight_gradient" and tensor.dtype == torch.float32:
            norm = torch.linalg.vector_norm(tensor).item()
        minimum, maximum = tensor.aminmax()
        peak = max(maximum.item(), -minimum.item())  # both are NaN if any element is
        self.readings[key] = TensorReading(module, kind, tensor.numel(), peak, sample, norm)

    def _before_forward(self, name: str, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        given = _first_tensor(args or kwargs.get("hidden_states"))
        if given is not None:
            if self._call_stack:  # the input was computed by the caller, so it counts as the caller's
                self._read(self._next_key(self.running_module, "intermediate"), given)
            # The hook gets the gradient summed over all modules that read this tensor, such as q_proj, k_proj
            # and v_proj, so each of them reports the same. A parent would only repeat its children.
            is_leaf = next(module.children(), None) is None
            if given.requires_grad and is_leaf:
                given.register_hook(partial(self._read, self._next_key(name, "input_gradient")))
        self._call_stack.append(name)

    def _after_forward(self, name: str, module: torch.nn.Module, args: Any, result: Any) -> None:
        self._call_stack.pop()
        output = _first_tensor(result)
        if output is not None:
            self._read(self._next_key(name, "output"), output)
            if output.requires_grad:
                output.register_hook(partial(self._read, self._next_key(name, "output_gradient")))

    def _read_and_free(self, key: ReadingKey, parameter: torch.Tensor) -> None:
        self._read(key, parameter.grad)
        parameter.grad = None
