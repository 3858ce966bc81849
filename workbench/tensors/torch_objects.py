"""Inert stand-ins for the few names in a pickle that a checkpoint's tensors need."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from workbench.tensors.checkpoint import Tensor, sizes
from workbench.tensors.elements import ELEMENTS
from workbench.tensors.pickles import Name, Unknown
from workbench.tensors.sources import File, Span
from workbench.tensors.strided import reach, view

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
    kind: str
    file: File
    offset: int
    size: int


def _tensor(storage: Storage, dtype: str, offset: Any, shape: Any, strides: Any, flags: Any) -> Any:
    if dtype not in ELEMENTS:
        return Unknown(f"a tensor of {dtype}")
    if isinstance(flags, dict) and flags.get("neg"):
        return Unknown("a lazily negated view")
    element, shape = ELEMENTS[dtype], sizes(shape)
    axes = list(zip(shape, sizes(strides), strict=True))
    start = sizes([offset])[0] * element.stored.itemsize
    if math.prod(shape) and start + reach(axes) * element.stored.itemsize > storage.size:
        raise ValueError(f"a tensor of shape {list(shape)} reaches past its {storage.size:,} stored bytes")
    return Tensor(element, shape, view(Span(storage.file, storage.offset + start), axes))


def _typed(storage: Storage, offset: Any, shape: Any, strides: Any, *rest: Any) -> Any:
    dtype = _STORAGE_DTYPES.get(storage.kind, storage.kind)
    return _tensor(storage, dtype, offset, shape, strides, rest[2] if len(rest) > 2 else None)


def _untyped(storage: Storage, offset: Any, shape: Any, strides: Any, *rest: Any) -> Any:
    dtype = rest[2].text.removeprefix("torch.")
    return _tensor(storage, dtype, offset, shape, strides, rest[3] if len(rest) > 3 else None)


def _with_attributes(rebuild: Name, _type: Any, arguments: Any, _state: Any) -> Any:
    is_plain = rebuild.text.startswith("torch._utils._rebuild_") and rebuild.text in BUILDERS
    return BUILDERS[rebuild.text](*arguments) if is_plain else Unknown(rebuild.text)


def _first(value: Any = None, *_: Any) -> Any:
    return value


def _ordered_dict(pairs: Any = None) -> Any:
    # Python 3 sets the items afterwards; only Python 2 passed them in.
    return Unknown("an OrderedDict from Python 2") if pairs else {}


BUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": _ordered_dict,
    "collections.defaultdict": lambda *_: {},
    "builtins.set": _first,
    "__builtin__.set": _first,
    "_codecs.encode": _first,  # bytes, in protocol 2
    "torch.Size": sizes,
    "torch.device": lambda *_: None,
    "torch._utils._rebuild_tensor": _typed,
    "torch._utils._rebuild_tensor_v2": _typed,
    "torch._utils._rebuild_tensor_v3": _untyped,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
    "torch._tensor._rebuild_from_type_v2": _with_attributes,
    "deepspeed.runtime.zero.config.ZeroStageEnum": _first,
}
