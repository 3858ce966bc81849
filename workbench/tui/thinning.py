"""A long series as the few points that draw the same picture."""

from itertools import pairwise

import numpy as np


def thin(y: np.ndarray, columns: int) -> np.ndarray:
    """The indices of each column's lowest, highest and first non-finite value, so no spike is lost."""
    if len(y) <= 2 * columns:
        return np.arange(len(y))
    kept = {0, len(y) - 1}
    edges = np.linspace(0, len(y), columns + 1).astype(int)
    for start, end in pairwise(edges):
        part = y[start:end]
        finite = np.isfinite(part)
        lowest, highest = np.where(finite, part, np.inf).argmin(), np.where(finite, part, -np.inf).argmax()
        kept |= {start + lowest, start + highest} | (set() if finite.all() else {start + finite.argmin()})
    return np.array(sorted(kept))
