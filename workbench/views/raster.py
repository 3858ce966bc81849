"""Smooth a series and turn it into braille dots, in time that is linear in its length.

A long series is not thinned out. Each column of dots spans all of the values that fall into it, so a spike
of one step in a million still shows.
"""

import numpy as np

BRAILLE = 0x2800
"""The code point of the braille character with no dots. Each dot adds one bit to it."""
DOTS_ACROSS = 2
DOTS_DOWN = 4
_DOT_BITS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])


def _window_sums(terms: np.ndarray, width: int) -> np.ndarray:
    """Sum the `width` terms that are centred on each one.

    The usual way, a difference of running sums, would lose every later value after one loss of 1e38. So the
    terms are cut into blocks of `width`, and a window is the end of one block plus the start of the next.
    """
    padded = np.zeros((len(terms) // width + 3) * width)
    padded[width // 2 : width // 2 + len(terms)] = terms
    blocks = padded.reshape(-1, width)
    sums = blocks[:, ::-1].cumsum(1)[:, ::-1]  # from each term to the end of its block
    sums[:-1, 1:] += blocks[1:, :-1].cumsum(1)
    return sums.ravel()[: len(terms)]


def smooth(values: np.ndarray, width: int) -> np.ndarray:
    """Return the mean of the finite values in a centred window. A value that is not finite becomes NaN."""
    finite = np.isfinite(values)
    with np.errstate(all="ignore"):
        means = _window_sums(np.where(finite, values, 0), width) / _window_sums(finite, width)
    return np.where(finite, means, np.nan)


def spans(x: np.ndarray, y: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and highest y that the line reaches between each two edges, or NaN in a gap."""
    if not len(x):
        return np.full(len(edges) - 1, np.nan), np.full(len(edges) - 1, np.nan)
    # First the heights at which the line crosses the edges. Beside a NaN they are NaN, so no gap is bridged.
    with np.errstate(all="ignore"):
        crossings = np.interp(edges, x, y, left=np.nan, right=np.nan)
    low = np.fmin(crossings[:-1], crossings[1:])
    high = np.fmax(crossings[:-1], crossings[1:])

    # Then the points between the edges. The last interval includes its right edge.
    starts = np.append(np.searchsorted(x, edges[:-1]), np.searchsorted(x, edges[-1], "right"))
    with_points = np.flatnonzero(np.diff(starts))
    if len(with_points):
        y = y[: starts[-1]]
        low[with_points] = np.fmin(low[with_points], np.fmin.reduceat(y, starts[with_points]))
        high[with_points] = np.fmax(high[with_points], np.fmax.reduceat(y, starts[with_points]))
    return low, high


def dots(top: np.ndarray, bottom: np.ndarray, rows: int) -> np.ndarray:
    """Return each cell's braille bits, when each column of dots is filled from `top` down to `bottom`."""
    # The ends are rounded inwards. Neighbouring columns meet in a point, and if both drew it, every slope
    # would be twice as thick. A span that then holds no dot gets the nearest one.
    first = np.ceil(top)
    last = np.floor(bottom)
    holds_no_dot = first > last
    middle = np.round((top + bottom) / 2)
    first = np.where(holds_no_dot, middle, first)
    last = np.where(holds_no_dot, middle, last)

    heights = np.arange(rows * DOTS_DOWN)[:, None]
    is_set = (heights >= first) & (heights <= last)
    return (is_set.reshape(rows, DOTS_DOWN, -1, DOTS_ACROSS) * _DOT_BITS[None, :, None, :]).sum((1, 3))
