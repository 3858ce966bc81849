"""Inert stand-ins for the few functions that a pickle calls to rebuild tensors and their containers.

Each takes the arguments of the function that it stands in for. Those come from the file, and may be anything.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from workbench.tensors.checkpoint import Tensor, checked_sizes
from workbench.tensors.elements import ELEMENTS
from workbench.tensors.pickles import Global, Unknown
from workbench.tensors.sources import Contiguous, File, MalformedError
from workbench.tensors.strided import extent, view

_STORAGE_DTYPES = {
    "torch.DoubleStorage": "float64",
    "torch.FloatStorage": "float32",
    "torch.HalfStorage": "float16",
    "torch.BFloat16Storage": "bfloat16",
    "torch.LongStorage": "int64",
    "torch.IntStorage": "int32",
    "torch.ShortStorage": "int16",
    "torch.CharStorage": "int8",
    "torch.ByteStorage": "uint8",
    "torch.BoolStorage": "bool",
}


@dataclass(frozen=True, slots=True)
class Storage:
    """The raw elements that one or more tensors view: `size` bytes of a file, from `offset` on."""

    class_name: str
    """Its class in torch, such as `torch.FloatStorage`."""
    file: File
    offset: int
    size: int


def _view_of(storage: Storage, dtype: str, offset: Any, shape: Any, strides: Any, metadata: Any) -> Any:
    """Make the tensor that views `storage` from its element `offset` on, if all of it lies inside."""
    if dtype not in ELEMENTS:
        return Unknown(f"a tensor of {dtype}")
    if isinstance(metadata, dict) and metadata.get("neg"):
        return Unknown("a lazily negated view")
    element = ELEMENTS[dtype]
    shape = checked_sizes(shape)
    axes = list(zip(shape, checked_sizes(strides), strict=True))
    start = checked_sizes([offset])[0] * element.stored.itemsize
    end = start + extent(axes) * element.stored.itemsize
    if math.prod(shape) and end > storage.size:
        raise MalformedError(
            f"a tensor of shape {list(shape)} reaches past its {storage.size:,} stored bytes"
        )
    return Tensor(element, shape, view(Contiguous(storage.file, storage.offset + start), axes))


def _rebuild_tensor(storage: Storage, offset: Any, shape: Any, strides: Any, *rest: Any) -> Any:
    """The storage's class gives the dtype. `rest` is (requires_grad, hooks, metadata), or the start of it."""
    dtype = _STORAGE_DTYPES.get(storage.class_name, storage.class_name)
    metadata = rest[2] if len(rest) > 2 else None
    return _view_of(storage, dtype, offset, shape, strides, metadata)


def _rebuild_tensor_v3(storage: Storage, offset: Any, shape: Any, strides: Any, *rest: Any) -> Any:
    """Newer dtypes have no storage class. `rest` is (requires_grad, hooks, dtype), and perhaps metadata."""
    dtype = rest[2].name.removeprefix("torch.")
    metadata = rest[3] if len(rest) > 3 else None
    return _view_of(storage, dtype, offset, shape, strides, metadata)


def _rebuild_from_type(rebuild: Global, _type: Any, arguments: Any, _attributes: Any) -> Any:
    """A subclass of Tensor, or a tensor with attributes, wraps the call that rebuilds its data."""
    if rebuild.name.startswith("torch._utils._rebuild_") and rebuild.name in BUILDERS:
        return BUILDERS[rebuild.name](*arguments)
    return Unknown(rebuild.name)


def _first_argument(value: Any = None, *_: Any) -> Any:
    """Stand in for a wrapper that adds nothing of interest, as `Parameter` does to its tensor."""
    return value


def _ordered_dict(pairs: Any = None) -> Any:
    # Python 3 sets the items afterwards; only Python 2 passed them in.
    return Unknown("an OrderedDict from Python 2") if pairs else {}


BUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": _ordered_dict,
    "collections.defaultdict": lambda *_: {},
    "builtins.set": _first_argument,
    "__builtin__.set": _first_argument,
    "_codecs.encode": _first_argument,  # bytes, in protocol 2
    "torch.Size": checked_sizes,
    "torch.device": lambda *_: None,
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v3": _rebuild_tensor_v3,
    "torch._utils._rebuild_parameter": _first_argument,
    "torch._utils._rebuild_parameter_with_state": _first_argument,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first_argument,
    "torch._tensor._rebuild_from_type_v2": _rebuild_from_type,
    "deepspeed.runtime.zero.config.ZeroStageEnum": _first_argument,
}
"""The stand-ins for `pickles.load`, by the name that a pickle calls."""
