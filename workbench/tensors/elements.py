"""The dtypes that a checkpoint can hold, and how their bytes become numbers."""

from dataclasses import dataclass
from functools import cache

import numpy as np


@dataclass(frozen=True)
class Element:
    """The dtype of a tensor's elements."""

    name: str
    """Its name in torch, such as `bfloat16`."""
    short: str
    """Its name in a narrow table, such as `bf16`."""
    stored: np.dtype
    """What numpy reads the bytes as. Floats narrower than 32 bits are read as unsigned integers."""

    @property
    def is_float(self) -> bool:
        """Whether it is a floating-point dtype."""
        return "float" in self.name

    def decode(self, stored: np.ndarray) -> np.ndarray:
        """Return the exact values of stored elements, in a dtype that numpy computes quickly in."""
        if self.name == "bfloat16":  # its 16 bits are the upper half of a float32
            return np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
        if self.name == "bool":  # any byte but 0 is true
            return np.minimum(stored, 1)
        if self.is_float and self.stored.itemsize < 4:
            # Every index is in range. "wrap" only spares numpy the check.
            return _lookup_table(self.name).take(stored, mode="wrap")
        return stored

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Round `values` to this dtype, and return them as they would be stored."""
        with np.errstate(all="ignore"):
            return values.astype(numpy_dtype(self.name)).view(self.stored)


def numpy_dtype(name: str) -> np.dtype:
    """Return the numpy dtype that torch calls `name`. bfloat16 and the float8s come from ml_dtypes."""
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


@cache
def _lookup_table(name: str) -> np.ndarray:
    """Return the float32 value of every bit pattern of an 8-bit or 16-bit float, indexed by the pattern."""
    dtype = numpy_dtype(name)
    patterns = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):  # some patterns are signalling NaNs
        return patterns.view(dtype).astype(np.float32)


ELEMENTS = {
    name: Element(name, short, np.dtype(stored))
    for name, short, stored in (
        ("float64", "fp64", "f8"),
        ("float32", "fp32", "f4"),
        ("float16", "fp16", "u2"),
        ("bfloat16", "bf16", "u2"),
        ("float8_e4m3fn", "e4m3", "u1"),
        ("float8_e5m2", "e5m2", "u1"),
        ("float8_e4m3fnuz", "e4m3uz", "u1"),
        ("float8_e5m2fnuz", "e5m2uz", "u1"),
        ("float8_e8m0fnu", "e8m0", "u1"),
        ("bool", "bool", "u1"),
        ("int8", "i8", "i1"),
        ("int16", "i16", "i2"),
        ("int32", "i32", "i4"),
        ("int64", "i64", "i8"),
        ("uint8", "u8", "u1"),
        ("uint16", "u16", "u2"),
        ("uint32", "u32", "u4"),
        ("uint64", "u64", "u8"),
    )
}
"""Every dtype that wb reads, by its name in torch."""
