"""Find the values of a series that jump far above those just before them."""

from dataclasses import dataclass

import numpy as np

WINDOW = 24
"""How many earlier values a value is compared with."""
MIN_EARLIER_VALUES = 4
MAX_CANDIDATES = 400
"""Only this many of the largest rises are examined, which keeps a long series quick."""


@dataclass(frozen=True)
class Spike:
    """One value that stands out."""

    index: int
    """Its position in the series."""
    value: float
    usual: float
    """The median of the values before it."""
    deviations: float
    """How far it is above `usual`, in units of the median change between those values."""


def spikes(values: np.ndarray) -> list[Spike]:
    """Return the largest sudden rises, the most unusual first. Values that are not finite are ignored."""
    finite_indices = np.flatnonzero(np.isfinite(values))
    finite = values[finite_indices]
    rises = np.diff(finite)[MIN_EARLIER_VALUES - 1 :]
    if not len(rises):
        return []
    count = min(MAX_CANDIDATES, len(rises))
    candidates = np.argpartition(rises, -count)[-count:] + MIN_EARLIER_VALUES
    peaks = finite[candidates]

    # A row for each candidate, of the values before it from the nearest back. Near the start of the series,
    # the few that there are repeat to fill the window.
    before = finite[candidates[:, None] - 1 - np.arange(WINDOW) % candidates[:, None]]
    usual = np.median(before, axis=1)
    # Noise is measured on differences, so that a loss that is falling fast does not pass for a noisy one.
    # It is at least 1% of the level, or the least wobble of a flat series would stand out.
    noise = np.median(np.abs(np.diff(before, axis=1)), axis=1)
    with np.errstate(over="ignore"):
        deviations = (peaks - usual) / np.maximum(noise, np.abs(usual) * 0.01 + 1e-12)
    # A spike gains more than half of its height within two steps. A slow climb does not.
    is_sudden = peaks - before[:, :2].min(1) > (peaks - usual) / 2

    found = []
    for row in np.argsort(-deviations, kind="stable"):
        if deviations[row] > 0 and is_sudden[row]:
            index = int(finite_indices[candidates[row]])
            found.append(Spike(index, float(peaks[row]), float(usual[row]), float(deviations[row])))
    return found
