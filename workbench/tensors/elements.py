"""The dtypes that a checkpoint can hold, and how their bytes become numbers."""

from dataclasses import dataclass
from functools import cache

import numpy as np


@dataclass(frozen=True)
class Element:
    name: str
    """As torch names it."""
    short: str
    stored: np.dtype
    """What numpy reads the bytes as: an unsigned integer where numpy has no such float."""

    @property
    def is_float(self) -> bool:
        return "float" in self.name

    def decode(self, stored: np.ndarray) -> np.ndarray:
        """The exact values, in a dtype that numpy computes quickly in."""
        if self.name == "bfloat16":  # the upper half of a float32
            return np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
        if self.name == "bool":
            return np.minimum(stored, 1)
        if self.is_float and self.stored.itemsize < 4:
            return _every_value(self.name).take(stored, mode="wrap")
        return stored

    def encode(self, values: np.ndarray) -> np.ndarray:
        """`values` rounded to this dtype, as they would be stored."""
        with np.errstate(all="ignore"):
            return values.astype(numpy_dtype(self.name)).view(self.stored)


def numpy_dtype(name: str) -> np.dtype:
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


@cache
def _every_value(name: str) -> np.ndarray:
    dtype = numpy_dtype(name)
    with np.errstate(invalid="ignore"):
        return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype).astype(np.float32)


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
        *((f"int{8 * size}", f"i{8 * size}", f"i{size}") for size in (1, 2, 4, 8)),
        *((f"uint{8 * size}", f"u{8 * size}", f"u{size}") for size in (1, 2, 4, 8)),
    )
}
