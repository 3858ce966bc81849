"""What a cast to a narrower float would lose."""

from dataclasses import dataclass

import numpy as np

from workbench.errors import WorkbenchError
from workbench.tensors.elements import ELEMENTS, Element, numpy_dtype

_TARGETS = ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")
_SPELLINGS = {
    **{spelling: name for name in _TARGETS for spelling in (name, ELEMENTS[name].short)},
    **dict.fromkeys(("float8", "fp8", "float8_e4m3", "fp8_e4m3", "e4m3fn"), "float8_e4m3fn"),
    "fp8_e5m2": "float8_e5m2",
}


@dataclass(frozen=True)
class Cast:
    element: Element
    largest: float
    smallest_normal: float
    overflows_from: float
    vanishes_up_to: float

    @classmethod
    def to(cls, dtype: str) -> "Cast":
        import ml_dtypes

        if (name := _SPELLINGS.get(dtype.strip().lower())) is None:
            fix = "Use fp16, bf16, fp32, float8 (which is e4m3) or e5m2."
            raise WorkbenchError(f"cannot cast to {dtype!r}", where="--cast", fix=fix)
        limits = ml_dtypes.finfo(numpy_dtype(name))
        largest = float(limits.max)
        last_step = float(limits.eps) * 2.0 ** (limits.maxexp - 1)
        # A tie rounds to the even neighbour, which is the largest value itself only in e4m3.
        tie = largest + last_step / 2
        overflows_from = tie if largest / last_step % 2 else float(np.nextafter(tie, np.inf))
        vanishes_up_to = float(limits.smallest_subnormal) / 2
        return cls(ELEMENTS[name], largest, float(limits.smallest_normal), overflows_from, vanishes_up_to)

    @np.errstate(invalid="ignore")  # a signalling NaN
    def losses(self, values: np.ndarray) -> tuple[int, int]:
        """How many finite values leave the range, and how many non-zero ones become zero."""
        if values.dtype.kind != "f":  # casting a model leaves its integers alone
            return 0, 0
        magnitudes = np.abs(values, dtype=np.float64)
        overflow = np.count_nonzero((magnitudes >= self.overflows_from) & (magnitudes < np.inf))
        underflow = np.count_nonzero((magnitudes <= self.vanishes_up_to) & (magnitudes > 0))
        return int(overflow), int(underflow)
