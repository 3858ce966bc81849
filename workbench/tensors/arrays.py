"""The reader for tensors that are already in memory: a torch module, a state dict, or nested numpy arrays.

It never imports torch. A caller who passes a torch object has imported it already.
"""

import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.tensors.checkpoint import Checkpoint, Tensor
from workbench.tensors.elements import ELEMENTS
from workbench.tensors.nesting import leaves


@dataclass(frozen=True)
class _NumpySource:
    """The elements of a numpy array, in this machine's byte order."""

    location: object
    """The address, shape and strides. Only these are compared, so tied arrays give equal sources."""
    array: np.ndarray = field(compare=False)

    def fill(self, start: int, out: np.ndarray) -> None:
        # Reshaping would copy all of a strided array, whereas slicing `flat` copies only the slice.
        flat = self.array.reshape(-1) if self.array.flags.c_contiguous else self.array.flat
        part = flat[start : start + out.size]
        out[:] = part.astype(part.dtype.newbyteorder("="), copy=False).view(out.dtype)


@dataclass(frozen=True)
class _TorchSource:
    """The elements of a torch tensor, which are copied from its device a chunk at a time."""

    location: object
    """The device, address, shape and strides. Only these are compared, so tied tensors give equal sources."""
    tensor: Any = field(compare=False)

    def fill(self, start: int, out: np.ndarray) -> None:
        torch = sys.modules["torch"]
        # torch cannot hand bfloat16 or float8 to numpy, so the bits travel as integers of the same width.
        bits = self.tensor.view(getattr(torch, f"int{8 * out.itemsize}"))
        if bits.is_contiguous():
            part = bits.view(-1)[start : start + out.size]
        else:
            part = bits.take(torch.arange(start, start + out.size, device=bits.device))
        out[:] = part.cpu().numpy().view(out.dtype)


def _add_torch(checkpoint: Checkpoint, name: str, tensor: Any) -> None:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if tensor.is_meta or tensor.is_nested or str(tensor.layout) != "torch.strided":
        checkpoint.skip(name, "a meta, nested or sparse tensor")
    elif hasattr(tensor, "to_local"):
        checkpoint.skip(name, "a distributed tensor")
    elif dtype not in ELEMENTS:
        checkpoint.skip(name, f"a tensor of {dtype}")
    else:
        tensor = tensor.detach().resolve_neg()
        location = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride())
        checkpoint.add(name, Tensor(ELEMENTS[dtype], tuple(tensor.shape), _TorchSource(location, tensor)))


def _add_numpy(checkpoint: Checkpoint, name: str, array: np.ndarray) -> None:
    if array.dtype.name not in ELEMENTS:
        checkpoint.skip(name, f"an array of {array.dtype.name}")
        return
    location = (array.ctypes.data, array.shape, array.strides)
    checkpoint.add(name, Tensor(ELEMENTS[array.dtype.name], array.shape, _NumpySource(location, array)))


def read_objects(root: Any) -> Checkpoint:
    """Collect the tensors and arrays in `root`, which may nest them, and modules, in dicts and lists."""
    checkpoint = Checkpoint(type(root).__name__, "in memory")
    torch = sys.modules.get("torch")

    def add(name: str, value: Any) -> None:
        if torch and isinstance(value, torch.Tensor):
            _add_torch(checkpoint, name, value)
        elif hasattr(value, "__array__"):
            _add_numpy(checkpoint, name, np.asarray(value))
        else:
            checkpoint.skip(name, type(value).__name__)

    for name, leaf in leaves(root, checkpoint.where):
        if torch and isinstance(leaf, torch.nn.Module):
            prefix = "" if leaf is root else f"{name}."
            for key, value in leaves(leaf.state_dict(), checkpoint.where):
                add(prefix + key, value)
        else:
            add(name, leaf)
    return checkpoint
