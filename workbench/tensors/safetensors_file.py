"""safetensors: the header's length, a JSON header, then the tensors end to end."""

import json
import math
from typing import Any

from workbench.tensors.checkpoint import Checkpoint, Tensor, past_limit, sizes
from workbench.tensors.elements import ELEMENTS
from workbench.tensors.sources import File, Span, damaged

MAX_HEADER_BYTES = 100_000_000  # the format's own limit

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_SKIPPED_DTYPES = {"C64", "F4", "F6_E2M3", "F6_E3M2"}


def _header(file: File, length: int) -> dict[str, Any]:
    if 8 + length > file.size:
        raise damaged(file.path, f"the header claims {length:,} bytes, but the file has {file.size:,}")
    if length > MAX_HEADER_BYTES:
        raise past_limit(file.path, "100 MB in a header")
    try:
        header = json.loads(file.read(8, length).decode())
    except (ValueError, RecursionError):
        raise damaged(file.path, "the header is not JSON") from None
    if not isinstance(header, dict):
        raise damaged(file.path, "the header is not a JSON object")
    header.pop("__metadata__", None)
    return header


def read_safetensors(file: File) -> Checkpoint:
    checkpoint = Checkpoint(str(file.path), "safetensors")
    length = int.from_bytes(file.read(0, 8), "little")
    stretches = []
    for name, entry in _header(file, length).items():
        try:
            code, shape, (begin, end) = entry["dtype"], sizes(entry["shape"]), sizes(entry["data_offsets"])
            element = None if code in _SKIPPED_DTYPES else ELEMENTS[_DTYPES[code]]
        except (KeyError, TypeError, ValueError):
            raise damaged(file.path, f"{name[:200]} has no valid dtype, shape and data_offsets") from None
        stretches.append((begin, end, name))
        if element is None:
            checkpoint.skip(name, f"a tensor of dtype {code}")
        elif (needed := math.prod(shape) * element.stored.itemsize) == end - begin:
            checkpoint.add(name, Tensor(element, shape, Span(file, 8 + length + begin)))
        else:
            cause = f"{name[:200]} has {end - begin:,} bytes, but its shape and dtype need {needed:,}"
            raise damaged(file.path, cause)

    position = 0
    for begin, end, name in sorted(stretches):
        if begin != position or end < begin:
            raise damaged(file.path, f"{name[:200]} does not begin where the tensor before it ends")
        position = end
    if (promised := 8 + length + position) != file.size:
        cause = "truncated" if promised > file.size else "too long"
        raise damaged(
            file.path, f"{cause}: the header promises {promised:,} bytes, the file has {file.size:,}"
        )
    return checkpoint
