"""The reader for safetensors files.

8 bytes   N, the length of the header, as a little-endian integer
N bytes   JSON: {name: {"dtype": "F32", "shape": [2, 3], "data_offsets": [begin, end]}, ...}
the rest  the tensors' elements, row-major, with no gaps; offsets count from the end of the header
"""

import json
import math
from typing import Any

from workbench.tensors.checkpoint import Checkpoint, Tensor, checked_sizes, past_limit
from workbench.tensors.elements import ELEMENTS
from workbench.tensors.sources import Contiguous, File, damaged

MAX_HEADER_BYTES = 100_000_000  # the format's own limit

DTYPE_NAMES = {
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
"""torch's name for each dtype, by its code in the header."""
# Valid in the format, but complex or narrower than a byte.
_SKIPPED_DTYPES = {"C64", "F4", "F6_E2M3", "F6_E3M2"}


def _read_header(file: File, length: int) -> dict[str, Any]:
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


def _check_ranges(file: File, data_start: int, ranges: list[tuple[int, int, str]]) -> None:
    """Refuse the file unless its tensors, each given as (begin, end, name), cover its data exactly."""
    position = 0
    for begin, end, name in sorted(ranges):
        if begin != position or end < begin:
            raise damaged(file.path, f"{name[:200]} does not begin where the tensor before it ends")
        position = end
    promised = data_start + position
    if promised != file.size:
        problem = "truncated" if promised > file.size else "too long"
        cause = f"{problem}: the header promises {promised:,} bytes, the file has {file.size:,}"
        raise damaged(file.path, cause)


def read_safetensors(file: File) -> Checkpoint:
    """Read a safetensors file's header, and check it against the size of the file."""
    checkpoint = Checkpoint(str(file.path), "safetensors")
    header_length = int.from_bytes(file.read(0, 8), "little")
    data_start = 8 + header_length
    ranges = []
    for name, entry in _read_header(file, header_length).items():
        try:
            dtype = entry["dtype"]
            shape = checked_sizes(entry["shape"])
            begin, end = checked_sizes(entry["data_offsets"])
            element = None if dtype in _SKIPPED_DTYPES else ELEMENTS[DTYPE_NAMES[dtype]]
        except (KeyError, TypeError, ValueError):
            raise damaged(file.path, f"{name[:200]} has no valid dtype, shape and data_offsets") from None
        ranges.append((begin, end, name))
        if element is None:
            checkpoint.skip(name, f"a tensor of dtype {dtype}")
            continue
        needed = math.prod(shape) * element.stored.itemsize
        if needed != end - begin:
            cause = f"{name[:200]} has {end - begin:,} bytes, but its shape and dtype need {needed:,}"
            raise damaged(file.path, cause)
        checkpoint.add(name, Tensor(element, shape, Contiguous(file, data_start + begin)))
    _check_ranges(file, data_start, ranges)
    return checkpoint
