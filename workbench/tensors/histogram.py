"""Two histograms: a sketch of the values for the table, and exact counts of their magnitudes."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from workbench.tensors.cast import Cast
from workbench.tensors.checkpoint import Tensor
from workbench.tensors.stats import Stats

BINS, LEVELS = 11, 7  # a full block would touch the row above
SAMPLE = 8192
LOWEST_EXPONENT = -1074


def sketch(sample: np.ndarray, stats: Stats) -> bytes:
    """The heights, 0 to LEVELS, of equal bins from the minimum to the maximum."""
    if not stats.finite:
        return b""
    low, width = stats.min / 2, stats.max / 2 - stats.min / 2
    if not width:
        return bytes(LEVELS * (index == BINS // 2) for index in range(BINS))
    if stats.finite < stats.count:
        sample = sample[np.isfinite(sample)]
    positions = (np.multiply(sample, 0.5, dtype=np.float64) - low) / width * BINS
    counts = np.bincount(positions.astype(np.intp), minlength=BINS + 1).tolist()
    counts[BINS - 1] += counts.pop()
    counts[0], counts[-1] = counts[0] or 1, counts[-1] or 1  # the extremes exist, sampled or not
    most = max(counts)
    return bytes([-(-LEVELS * count // most) for count in counts])


class Magnitudes(NamedTuple):
    by_exponent: Counter[int]
    """For each e, how many floats have 2**e <= |value| < 2**(e + 1)."""
    overflow: int
    underflow: int


def magnitudes(tensors: Iterable[Tensor], cast: Cast, is_cancelled: Callable[[], bool]) -> Magnitudes:
    by_exponent: Counter[int] = Counter()
    losses = np.zeros(2, int)
    floats = (tensor.in_any_order() for tensor in tensors if tensor.element.is_float)
    for values in (chunk for tensor in floats for chunk in tensor.chunks()):
        if is_cancelled():
            break
        values = values[np.isfinite(values)]
        counts = np.bincount(np.frexp(values[values != 0])[1] - 1 - LOWEST_EXPONENT)
        by_exponent.update({int(at) + LOWEST_EXPONENT: int(counts[at]) for at in counts.nonzero()[0]})
        losses += cast.losses(values)
    return Magnitudes(by_exponent, *losses.tolist())
