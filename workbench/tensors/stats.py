"""Statistics of an array, summed in float64 whatever its dtype, and of several arrays together."""

import math
from typing import NamedTuple

import numpy as np

CHUNK = 1 << 18
"""Elements at a time: few enough to stay in the processor's cache."""

_ONES = np.ones(512)


class Stats(NamedTuple):
    """Mean, std, min and max are over the finite values, and NaN if there are none."""

    count: int = 0  # type: ignore[assignment]
    zeros: int = 0
    nan: int = 0
    inf: int = 0
    mean: float = math.nan
    std: float = math.nan
    min: float = math.nan
    max: float = math.nan

    @property
    def finite(self) -> int:
        return self.count - self.nan - self.inf

    @property
    def rms(self) -> float:
        return math.hypot(self.mean, self.std)

    def merge(self, other: "Stats") -> "Stats":
        if not other.count or not self.count:
            return self if self.count else other
        counts = (
            self.count + other.count,
            self.zeros + other.zeros,
            self.nan + other.nan,
            self.inf + other.inf,
        )
        if not other.finite or not self.finite:
            return Stats(*counts, *(self if self.finite else other)[4:])
        # Chan's update, arranged so that nothing is squared: float64's own extremes survive it.
        total = self.finite + other.finite
        mine, theirs = self.finite / total, other.finite / total
        half_gap = other.mean / 2 - self.mean / 2
        between = half_gap * (2 * math.sqrt(mine * theirs))
        std = math.hypot(self.std * math.sqrt(mine), other.std * math.sqrt(theirs), between)
        mean = self.mean + half_gap * theirs + half_gap * theirs
        return Stats(*counts, mean, std, min(self.min, other.min), max(self.max, other.max))


def summarise(values: np.ndarray) -> Stats:
    """Of a flat array of at most CHUNK decoded values."""
    count = values.size
    if not count:
        return Stats()
    low, high = np.minimum.reduce(values).item(), np.maximum.reduce(values).item()
    if not (math.isfinite(low) and math.isfinite(high)):
        finite = summarise(values[np.isfinite(values)])
        nan = int(np.count_nonzero(np.isnan(values)))
        return finite._replace(count=count, nan=nan, inf=count - finite.count - nan)
    zeros = int(np.count_nonzero(values == 0)) if low <= 0 <= high else 0
    if low == high:
        return Stats(count, zeros, 0, 0, float(low), 0.0, low, high)

    wide = values.astype(np.float64)
    exponent = math.frexp(max(-low, high))[1] - 1
    scale = 2.0**exponent if abs(exponent) > 400 else 1.0  # or the squares would leave float64's range
    if scale != 1:
        wide /= scale
    mean, square = _mean_and_square(wide)
    variance = square - mean * mean
    if variance * 64 < square:  # the subtraction cancelled, as in 1000 ± 0.001: centre, and sum again
        wide -= mean
        rest, square = _mean_and_square(wide)
        mean, variance = mean + rest, max(square - rest * rest, 0.0)
    return Stats(count, zeros, 0, 0, mean * scale, math.sqrt(variance) * scale, low, high)


def _mean_and_square(wide: np.ndarray) -> tuple[float, float]:
    # BLAS sums three times as fast as numpy does.
    total = wide.reshape(-1, _ONES.size).dot(_ONES).sum() if wide.size == CHUNK else np.add.reduce(wide)
    return float(total) / wide.size, float(wide.dot(wide)) / wide.size
