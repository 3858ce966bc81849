"""The values of a series that stand out from those before them."""

from dataclasses import dataclass

import numpy as np

WINDOW = 24
CANDIDATES = 400
SHORTEST = 4


@dataclass(frozen=True)
class Spike:
    index: int
    value: float
    usual: float
    """The median of the values before it."""
    deviations: float


def spikes(values: np.ndarray) -> list[Spike]:
    """The largest sudden rises, the most unusual first. A value that is not finite is passed over."""
    indices = np.flatnonzero(np.isfinite(values))
    finite = values[indices]
    rises = np.diff(finite)[SHORTEST - 1 :]
    if not len(rises):
        return []
    chosen = np.argpartition(rises, -min(CANDIDATES, len(rises)))[-CANDIDATES:] + SHORTEST
    # Near the start, the few earlier values are repeated to fill the window.
    before = finite[chosen[:, None] - 1 - np.arange(WINDOW) % chosen[:, None]]
    usual = np.median(before, axis=1)
    # From differences, so that a loss that is falling fast does not pass for a noisy one.
    noise = np.median(np.abs(np.diff(before, axis=1)), axis=1)
    with np.errstate(over="ignore"):
        deviations = (finite[chosen] - usual) / np.maximum(noise, np.abs(usual) * 0.01 + 1e-12)
    is_sudden = finite[chosen] - before[:, :2].min(1) > (finite[chosen] - usual) / 2
    return [
        Spike(int(indices[chosen[at]]), float(finite[chosen[at]]), float(usual[at]), float(deviations[at]))
        for at in np.argsort(-deviations, kind="stable")
        if deviations[at] > 0 and is_sudden[at]
    ]
