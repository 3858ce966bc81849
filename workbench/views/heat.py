"""A table of magnitudes as a heat map, two pixels to a character."""

from itertools import groupby

import numpy as np
from rich.segment import Segment
from rich.text import Text

from workbench.views.palette import HEAT_LEVELS, Palette, heat
from workbench.views.plot import NOT_FINITE, style_of
from workbench.views.text import number

_UNKNOWN, _BROKEN = -1, HEAT_LEVELS


def _starts(count: int, size: int) -> np.ndarray:
    """The first of `count` things that falls into each of `size` places."""
    return np.arange(size) * count // size


def middle_of(starts: np.ndarray, index: int) -> int:
    """The middle one of the places that show the thing at `index`."""
    return int(np.flatnonzero(starts == starts[starts <= index][-1]).mean())


class Heat:
    """NaN is left blank, and infinity is marked. Where several values share a pixel, the highest shows."""

    def __init__(
        self, values: np.ndarray, is_relative: bool, width: int, height: int, palette: Palette
    ) -> None:
        count, self.is_relative = len(values), is_relative
        self.rows = _starts(count, min(count * max(2 * height // count, 1), 2 * height))
        self.rows = np.pad(self.rows, (0, len(self.rows) % 2), "edge")
        self.columns = _starts(values.shape[1], width)
        pixels = np.maximum.reduceat(np.maximum.reduceat(self._levels(values), self.rows), self.columns, 1)
        colours = [*map(heat, range(HEAT_LEVELS)), palette.bad, palette.background]

        def segment(top: int, bottom: int, length: int) -> Segment:
            glyph, ink = (NOT_FINITE, palette.background) if top == bottom == _BROKEN else ("▀", colours[top])
            return Segment(glyph * length, style_of(ink, colours[bottom]))

        self.lines = [
            [segment(*pair, len(list(run))) for pair, run in groupby(zip(upper, lower, strict=True))]
            for upper, lower in zip(pixels[::2].tolist(), pixels[1::2].tolist(), strict=True)
        ]

    def _levels(self, values: np.ndarray) -> np.ndarray:
        logs = np.log10(np.where(np.isfinite(values) & (values > 0), values, np.nan))
        if self.is_relative:
            logs -= np.ma.median(np.ma.masked_invalid(logs), 1).filled(0)[:, None]
        seen = logs[np.isfinite(logs)]
        # Percentiles, so that one wild value leaves colours for the rest.
        self.low, self.high = map(float, np.percentile(seen, [1, 99]) if len(seen) else (0, 0))
        shares = np.nan_to_num((logs - self.low) / max(self.high - self.low, 1e-9)).clip(0, 1)
        levels = np.round(shares * (HEAT_LEVELS - 1)).astype(int)
        return np.select([np.isinf(values), np.isnan(values)], [_BROKEN, _UNKNOWN], levels)

    def key(self, palette: Palette) -> Text:
        low, high = (number(10**end, 2) for end in (self.low, self.high))
        scale = Text.assemble(*(("█", heat(level)) for level in range(0, HEAT_LEVELS, 2)))
        return Text.assemble(
            f"{low} ", scale, f" {high}", " × its median" * self.is_relative, style=palette.muted
        )
