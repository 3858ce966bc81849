"""Tensors that are already in memory: a torch module, a state dict, or nested numpy arrays."""

import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.tensors.checkpoint import Checkpoint, Tensor
from workbench.tensors.elements import ELEMENTS
from workbench.tensors.nesting import leaves


@dataclass(frozen=True)
class _NumpyArray:
    place: object
    array: np.ndarray = field(compare=False)

    def fill(self, start: int, out: np.ndarray) -> None:
        flat = self.array.reshape(-1) if self.array.flags.c_contiguous else self.array.flat
        part = flat[start : start + out.size]
        out[:] = part.astype(part.dtype.newbyteorder("="), copy=False).view(out.dtype)


@dataclass(frozen=True)
class _TorchTensor:
    """Leaves its device a chunk at a time."""

    place: object
    tensor: Any = field(compare=False)

    def fill(self, start: int, out: np.ndarray) -> None:
        torch = sys.modules["torch"]
        bits = self.tensor.view(getattr(torch, f"int{8 * out.itemsize}"))
        if bits.is_contiguous():
            part = bits.view(-1)[start : start + out.size]
        else:
            part = bits.take(torch.arange(start, start + out.size, device=bits.device))
        out[:] = part.cpu().numpy().view(out.dtype)


def _from_torch(tensor: Any) -> Tensor | str:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if tensor.is_meta or tensor.is_nested or str(tensor.layout) != "torch.strided":
        return "a meta, nested or sparse tensor"
    if hasattr(tensor, "to_local"):
        return "a distributed tensor"
    if dtype not in ELEMENTS:
        return f"a tensor of {dtype}"
    tensor = tensor.detach().resolve_neg()
    place = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride())
    return Tensor(ELEMENTS[dtype], tuple(tensor.shape), _TorchTensor(place, tensor))


def _from_numpy(array: np.ndarray) -> Tensor | str:
    if array.dtype.name not in ELEMENTS:
        return f"an array of {array.dtype.name}"
    place = (array.ctypes.data, array.shape, array.strides)
    return Tensor(ELEMENTS[array.dtype.name], array.shape, _NumpyArray(place, array))


def read_objects(root: Any) -> Checkpoint:
    checkpoint = Checkpoint(type(root).__name__, "in memory")
    torch = sys.modules.get("torch")  # whoever holds a torch object has imported it

    def add(name: str, value: Any) -> None:
        if torch and isinstance(value, torch.Tensor):
            tensor = _from_torch(value)
        else:
            tensor = _from_numpy(np.asarray(value)) if hasattr(value, "__array__") else type(value).__name__
        if isinstance(tensor, Tensor):
            checkpoint.add(name, tensor)
        else:
            checkpoint.skip(name, tensor)

    for name, leaf in leaves(root, checkpoint.where):
        if not (torch and isinstance(leaf, torch.nn.Module)):
            add(name, leaf)
            continue
        for key, value in leaves(leaf.state_dict(), checkpoint.where):
            add(key if leaf is root else f"{name}.{key}", value)
    return checkpoint
