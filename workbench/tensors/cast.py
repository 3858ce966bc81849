"""What a cast to a narrower floating-point dtype would lose, counted without making the cast."""

from dataclasses import dataclass

import numpy as np

from workbench.errors import WorkbenchError
from workbench.tensors.elements import ELEMENTS, Element, numpy_dtype

# The dtypes that can be cast to, each with the other ways to write it.
_ALIASES = {
    "float32": ("fp32",),
    "bfloat16": ("bf16",),
    "float16": ("fp16",),
    "float8_e4m3fn": ("e4m3", "float8", "fp8", "float8_e4m3", "fp8_e4m3", "e4m3fn"),
    "float8_e5m2": ("e5m2", "fp8_e5m2"),
}
_SPELLINGS = {spelling: name for name, aliases in _ALIASES.items() for spelling in (name, *aliases)}


@dataclass(frozen=True)
class Cast:
    """The range of the dtype that is cast to, under rounding to nearest with ties to even."""

    element: Element
    largest: float
    """Its largest finite value: 65504 for fp16."""
    smallest_normal: float
    """Smaller magnitudes are subnormal, and keep fewer bits."""
    overflows_from: float
    """The smallest magnitude that rounds to more than `largest`: 65520 for fp16."""
    vanishes_up_to: float
    """The largest magnitude that rounds to zero: 2⁻²⁵ for fp16."""

    @classmethod
    def to(cls, dtype: str) -> "Cast":
        """Describe the cast to `dtype`, which is the value of --cast as the user wrote it."""
        import ml_dtypes

        name = _SPELLINGS.get(dtype.strip().lower())
        if name is None:
            fix = "Use fp16, bf16, fp32, float8 (which is e4m3) or e5m2."
            raise WorkbenchError(f"cannot cast to {dtype!r}", where="--cast", fix=fix)
        limits = ml_dtypes.finfo(numpy_dtype(name))
        largest = float(limits.max)

        # The largest values are `spacing` apart, so whatever is more than half of that above `largest`
        # overflows. The tie itself rounds to the neighbour whose mantissa is even. The mantissa of `largest`
        # is usually all ones, and so odd, and the tie overflows. But e4m3 reserves that pattern for NaN, so
        # its `largest`, 448, is even, and the tie, 464, rounds down to it.
        spacing = float(limits.eps) * 2.0 ** (limits.maxexp - 1)
        tie = largest + spacing / 2
        is_largest_odd = largest / spacing % 2 != 0
        overflows_from = tie if is_largest_odd else float(np.nextafter(tie, np.inf))

        # The tie between zero and the smallest subnormal rounds to zero, which is even.
        vanishes_up_to = float(limits.smallest_subnormal) / 2
        return cls(ELEMENTS[name], largest, float(limits.smallest_normal), overflows_from, vanishes_up_to)

    @np.errstate(invalid="ignore")  # widening a signalling NaN would warn
    def count_lost(self, values: np.ndarray) -> tuple[int, int]:
        """Count the finite values that would overflow, and the non-zero ones that would become zero."""
        if values.dtype.kind != "f":  # casting a model leaves its integers alone
            return 0, 0
        magnitudes = np.abs(values, dtype=np.float64)
        overflow = np.count_nonzero((magnitudes >= self.overflows_from) & (magnitudes < np.inf))
        underflow = np.count_nonzero((magnitudes <= self.vanishes_up_to) & (magnitudes > 0))
        return int(overflow), int(underflow)
