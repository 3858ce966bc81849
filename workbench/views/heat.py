"""Draw a table of magnitudes as a heat map on a logarithmic scale.

A character cell holds two pixels, one above the other: the glyph `▀` takes the upper one's colour, and its
background the lower one's.
"""

from itertools import groupby

import numpy as np
from rich.segment import Segment
from rich.text import Text

from workbench.views.palette import HEAT_LEVELS, Palette, heat
from workbench.views.plot import NOT_FINITE, style_of
from workbench.views.text import number

# Two more levels, below and above the real ones, since a pixel takes the highest level of its values.
_UNKNOWN_LEVEL = -1
_NOT_FINITE_LEVEL = HEAT_LEVELS


def _first_indices(count: int, pixels: int) -> np.ndarray:
    """Spread `count` items evenly over `pixels`, and return the first item that each pixel shows."""
    return np.arange(pixels) * count // pixels


def middle_pixel(first_indices: np.ndarray, index: int) -> int:
    """Return the middle one of the pixels that show item `index`, given `HeatGrid.rows` or `.columns`."""
    first = first_indices[first_indices <= index][-1]
    return int(np.flatnonzero(first_indices == first).mean())


class HeatGrid:
    """A drawn heat map. NaN is blank, infinity is marked, and a pixel shows the highest of its values."""

    rows: np.ndarray
    """For each row of pixels, the first row of the table that it shows."""
    columns: np.ndarray
    """For each column of pixels, the first column of the table that it shows."""
    lines: list[list[Segment]]

    def __init__(
        self, values: np.ndarray, is_relative: bool, width: int, height: int, palette: Palette
    ) -> None:
        """Fit `values` into `width` by `height` cells. With `is_relative`, divide each row by its median."""
        self.is_relative = is_relative
        self._palette = palette
        # Where there is room, every row of the table gets the same number of pixels.
        pixels_per_row = max(2 * height // len(values), 1)
        rows = _first_indices(len(values), min(len(values) * pixels_per_row, 2 * height))
        self.rows = np.pad(rows, (0, len(rows) % 2), "edge")  # to fill the last line's lower half
        self.columns = _first_indices(values.shape[1], width)

        pixels = np.maximum.reduceat(self._levels(values), self.rows, axis=0)
        pixels = np.maximum.reduceat(pixels, self.columns, axis=1).tolist()
        self._colours = {level: heat(level) for level in range(HEAT_LEVELS)}
        self._colours |= {_NOT_FINITE_LEVEL: palette.bad, _UNKNOWN_LEVEL: palette.background}
        self.lines = [self._line(pixels[row], pixels[row + 1]) for row in range(0, len(pixels), 2)]

    def _levels(self, values: np.ndarray) -> np.ndarray:
        """Turn each value into a level of colour, and set `_low` and `_high`, the scale's ends in log10."""
        logs = np.log10(np.where(np.isfinite(values) & (values > 0), values, np.nan))
        if self.is_relative:
            logs -= np.ma.median(np.ma.masked_invalid(logs), 1).filled(0)[:, None]
        finite_logs = logs[np.isfinite(logs)]
        self._low = self._high = 0.0
        if len(finite_logs):  # the ends are percentiles, so that one wild value leaves colours for the rest
            self._low, self._high = np.percentile(finite_logs, [1, 99]).tolist()
        shares = np.nan_to_num((logs - self._low) / max(self._high - self._low, 1e-9)).clip(0, 1)
        levels = np.round(shares * (HEAT_LEVELS - 1)).astype(int)
        return np.select([np.isinf(values), np.isnan(values)], [_NOT_FINITE_LEVEL, _UNKNOWN_LEVEL], levels)

    def _line(self, upper_levels: list[int], lower_levels: list[int]) -> list[Segment]:
        segments = []
        for (upper, lower), equal_cells in groupby(zip(upper_levels, lower_levels, strict=True)):
            if upper == lower == _NOT_FINITE_LEVEL:
                glyph, foreground = NOT_FINITE, self._palette.background
            else:
                glyph, foreground = "▀", self._colours[upper]
            style = style_of(foreground, self._colours[lower])
            segments.append(Segment(glyph * len(list(equal_cells)), style))
        return segments

    def legend(self) -> Text:
        """Write the colour scale between its lowest and highest values."""
        scale = Text.assemble(*(("█", heat(level)) for level in range(0, HEAT_LEVELS, 2)))
        unit = " × its median" if self.is_relative else ""
        low = f"{number(10**self._low, 2)} "
        high = f" {number(10**self._high, 2)}{unit}"
        return Text.assemble(low, scale, high, style=self._palette.muted)
