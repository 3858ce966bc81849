"""Two histograms: a sampled sketch of the values for the table, and exact counts of their magnitudes."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from workbench.tensors.cast import Cast
from workbench.tensors.checkpoint import Tensor
from workbench.tensors.stats import Stats

BINS = 11
LEVELS = 7
"""The height of a sketch's tallest bar, in eighths of a line. A full block would touch the row above."""
SAMPLE = 8192
"""About how many of a large tensor's values a sketch is drawn from."""
LOWEST_EXPONENT = -1074
"""The exponent of float64's smallest subnormal."""


def sketch(sample: np.ndarray, stats: Stats) -> bytes:
    """Return the heights, 0 to LEVELS, of BINS equal bins from the tensor's minimum to its maximum.

    `stats` are those of the whole tensor, of which `sample` holds some values.
    """
    if not stats.finite:
        return b""
    # Everything is halved, because max − min can overflow float64.
    low = stats.min / 2
    width = stats.max / 2 - stats.min / 2
    if not width:
        return bytes(LEVELS if index == BINS // 2 else 0 for index in range(BINS))
    if stats.finite < stats.count:
        sample = sample[np.isfinite(sample)]
    positions = (np.multiply(sample, 0.5, dtype=np.float64) - low) / width * BINS
    counts = np.bincount(positions.astype(np.intp), minlength=BINS + 1).tolist()
    counts[BINS - 1] += counts.pop()  # the maximum itself falls just past the last bin
    for end in (0, -1):  # the minimum and the maximum exist, sampled or not
        counts[end] = max(counts[end], 1)
    tallest = max(counts)
    return bytes([math.ceil(LEVELS * count / tallest) for count in counts])


class Magnitudes(NamedTuple):
    """The exact histogram of the magnitudes of finite, non-zero floats, and what a cast would lose."""

    by_exponent: Counter[int]
    """For each e, how many floats have 2**e <= |value| < 2**(e + 1)."""
    overflow: int
    """How many of the floats would be too large for the dtype that is cast to."""
    underflow: int
    """How many would become zero in that dtype. Those that would become subnormal are not counted."""


def magnitudes(tensors: Iterable[Tensor], cast: Cast, is_cancelled: Callable[[], bool]) -> Magnitudes:
    """Read the floating-point tensors and count their values by power of two. Stop early if cancelled."""
    by_exponent: Counter[int] = Counter()
    overflow = underflow = 0
    floats = (tensor.in_any_order() for tensor in tensors if tensor.element.is_float)
    for values in (chunk for tensor in floats for chunk in tensor.chunks()):
        if is_cancelled():
            break
        values = values[np.isfinite(values)]
        exponents = np.frexp(values[values != 0])[1] - 1  # frexp's mantissa lies in [0.5, 1)
        counts = np.bincount(exponents - LOWEST_EXPONENT)  # bincount takes no negative numbers
        for index in counts.nonzero()[0]:
            by_exponent[int(index) + LOWEST_EXPONENT] += int(counts[index])
        overflowing, vanishing = cast.count_lost(values)
        overflow += overflowing
        underflow += vanishing
    return Magnitudes(by_exponent, overflow, underflow)
