"""Statistics of an array, summed in float64 whatever its dtype, and of several arrays together."""

import math
from typing import NamedTuple

import numpy as np

CHUNK = 1 << 18
"""How many elements are summed at a time: few enough to stay in the processor's cache."""

_ONES = np.ones(512)


class Stats(NamedTuple):
    """The statistics of some values. Mean, std, min and max are over the finite ones, and NaN if none is."""

    count: int = 0  # type: ignore[assignment]
    zeros: int = 0
    nan: int = 0
    inf: int = 0
    mean: float = math.nan
    std: float = math.nan
    """The population's standard deviation, which divides by n."""
    min: float = math.nan
    max: float = math.nan

    @property
    def finite(self) -> int:
        """The number of finite values."""
        return self.count - self.nan - self.inf

    @property
    def rms(self) -> float:
        """The root mean square of the finite values, √(mean² + std²)."""
        return math.hypot(self.mean, self.std)

    def merge(self, other: "Stats") -> "Stats":
        """Return the statistics of both sets of values together."""
        if not self.count:
            return other
        if not other.count:
            return self
        counts = (
            self.count + other.count,
            self.zeros + other.zeros,
            self.nan + other.nan,
            self.inf + other.inf,
        )
        if not other.finite or not self.finite:
            only = self if self.finite else other
            return Stats(*counts, only.mean, only.std, only.min, only.max)
        # Chan's parallel update. With p and q the two sides' fractions of the values, and δ = mean₂ − mean₁:
        #   mean = mean₁ + q·δ
        #   std² = p·std₁² + q·std₂² + p·q·δ²
        # δ is kept halved and `hypot` does the squaring, so that values near float64's limits stay in range.
        total = self.finite + other.finite
        p = self.finite / total
        q = other.finite / total
        half_delta = other.mean / 2 - self.mean / 2
        between = half_delta * (2 * math.sqrt(p * q))
        std = math.hypot(self.std * math.sqrt(p), other.std * math.sqrt(q), between)
        mean = self.mean + half_delta * q + half_delta * q
        return Stats(*counts, mean, std, min(self.min, other.min), max(self.max, other.max))


def summarise(values: np.ndarray) -> Stats:
    """Compute the statistics of a flat array of at most CHUNK decoded values."""
    count = values.size
    if not count:
        return Stats()
    low = np.minimum.reduce(values).item()
    high = np.maximum.reduce(values).item()
    if not (math.isfinite(low) and math.isfinite(high)):  # any NaN or infinity shows in one of the two
        finite = summarise(values[np.isfinite(values)])
        nan = int(np.count_nonzero(np.isnan(values)))
        return finite._replace(count=count, nan=nan, inf=count - finite.count - nan)
    zeros = int(np.count_nonzero(values == 0)) if low <= 0 <= high else 0
    if low == high:
        return Stats(count, zeros, 0, 0, float(low), 0.0, low, high)

    # The squares of huge or tiny values would leave float64's range. Dividing by a power of two is exact.
    wide = values.astype(np.float64)
    exponent = math.frexp(max(-low, high))[1] - 1
    scale = 2.0**exponent if abs(exponent) > 400 else 1.0
    if scale != 1:
        wide /= scale

    # Variance = E[x²] − E[x]², in one pass. If that cancels more than 6 bits, as for 1000 ± 0.001, subtract
    # the mean and sum again. What is then left of the mean is the first sum's rounding error.
    mean, mean_square = _moments(wide)
    variance = mean_square - mean * mean
    if variance * 64 < mean_square:
        wide -= mean
        residual, mean_square = _moments(wide)
        mean += residual
        variance = max(mean_square - residual * residual, 0.0)
    return Stats(count, zeros, 0, 0, mean * scale, math.sqrt(variance) * scale, low, high)


def _moments(wide: np.ndarray) -> tuple[float, float]:
    """Return E[x] and E[x²]."""
    # A product with a vector of ones lets BLAS do the sum, three times as fast as numpy does it.
    total = wide.reshape(-1, _ONES.size).dot(_ONES).sum() if wide.size == CHUNK else np.add.reduce(wide)
    return float(total) / wide.size, float(wide.dot(wide)) / wide.size
