"""Series as braille dots, in time that is linear in their length. No spike is thinned away."""

import numpy as np

BRAILLE = 0x2800
_BITS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])


def smooth(values: np.ndarray, window: int) -> np.ndarray:
    """The mean of the finite values within a centred window. A value that is not finite stays a gap."""
    finite = np.isfinite(values)

    def sums(terms: np.ndarray) -> np.ndarray:
        # By blocks, with no subtraction: after a loss of 1e38 a running sum would have lost all the rest.
        padded = np.zeros((len(terms) // window + 3) * window)
        padded[window // 2 : window // 2 + len(terms)] = terms
        blocks = padded.reshape(-1, window)
        to_end = blocks[:, ::-1].cumsum(1)[:, ::-1]
        to_end[:-1, 1:] += blocks[1:, :-1].cumsum(1)
        return to_end.ravel()[: len(terms)]

    with np.errstate(all="ignore"):
        return np.where(finite, sums(np.where(finite, values, 0)) / sums(finite), np.nan)


def spans(x: np.ndarray, y: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest that the line gets between each two edges: NaN where there is no line."""
    if not len(x):
        return np.full(len(edges) - 1, np.nan), np.full(len(edges) - 1, np.nan)
    with np.errstate(all="ignore"):
        crossings = np.interp(edges, x, y, left=np.nan, right=np.nan)  # NaN beside a NaN, so never bridged
    low, high = np.fmin(crossings[:-1], crossings[1:]), np.fmax(crossings[:-1], crossings[1:])
    starts = np.append(np.searchsorted(x, edges[:-1]), np.searchsorted(x, edges[-1], "right"))
    if len(filled := np.flatnonzero(np.diff(starts))):
        for extreme, choose in ((low, np.fmin), (high, np.fmax)):
            extreme[filled] = choose(extreme[filled], choose.reduceat(y[: starts[-1]], starts[filled]))
    return low, high


def dots(top: np.ndarray, bottom: np.ndarray, rows: int) -> np.ndarray:
    """Each cell's braille bits, for columns of dots that reach from `top` down to `bottom`."""
    heights = np.arange(rows * 4)[:, None]
    # Neighbours meet in a point. Were it drawn in both columns, every slope would be twice as thick.
    first, last = np.ceil(top), np.floor(bottom)
    middle, is_flat = np.round((top + bottom) / 2), first > last
    grid = (heights >= np.where(is_flat, middle, first)) & (heights <= np.where(is_flat, middle, last))
    return (grid.reshape(rows, 4, -1, 2) * _BITS[None, :, None, :]).sum((1, 3))
