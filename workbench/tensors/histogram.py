"""Two histograms: a sketch of the values for the table, and exact counts of their magnitudes."""

import numpy as np

from workbench.tensors.stats import Stats

BINS, LEVELS = 11, 8
SAMPLE = 8192
LOWEST_EXPONENT, HIGHEST_EXPONENT = -1074, 1023


def sketch(sample: np.ndarray, stats: Stats) -> bytes:
    """The heights, 0 to LEVELS, of equal bins from the minimum to the maximum."""
    if not stats.finite:
        return b""
    low, width = stats.min / 2, stats.max / 2 - stats.min / 2
    if not width:
        return bytes(LEVELS * (index == BINS // 2) for index in range(BINS))
    if stats.finite < stats.count:
        sample = sample[np.isfinite(sample)]
    positions = (sample.astype(np.float64) / 2 - low) / width * BINS
    counts = np.bincount(positions.astype(np.intp), minlength=BINS + 1).tolist()
    counts[BINS - 1] += counts.pop()
    counts[0], counts[-1] = counts[0] or 1, counts[-1] or 1  # the extremes exist, sampled or not
    most = max(counts)
    return bytes([-(-LEVELS * count // most) for count in counts])


def binades(values: np.ndarray) -> np.ndarray:
    """For each e from LOWEST_EXPONENT on, how many values have 2**e <= |value| < 2**(e + 1)."""
    exponents = np.frexp(values[np.isfinite(values) & (values != 0)].astype(np.float64))[1]
    return np.bincount(exponents - 1 - LOWEST_EXPONENT, minlength=HIGHEST_EXPONENT - LOWEST_EXPONENT + 1)
