"""Draw series on a pair of axes, as lines of text. The dashboard and `wb runs show` share this.

Curves are made of braille characters, each of which is a grid of 2 by 4 dots. A `Plot` says what to draw,
and a `DrawnPlot` is that plot at one size.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby

import numpy as np
from rich.segment import Segment
from rich.style import Style

from workbench.views import raster, ticks
from workbench.views.palette import Palette
from workbench.views.raster import DOTS_ACROSS, DOTS_DOWN

NOT_FINITE = "×"
MIN_WIDTH = 14
MIN_HEIGHT = 3
_MAX_MAGNITUDE = 1e300  # values are clipped to it, so that the difference of two cannot overflow


@dataclass(frozen=True)
class Series:
    """Points in the order of their `x`. A `y` that is not finite leaves a gap, and a mark at the top."""

    x: np.ndarray
    y: np.ndarray
    colour: str
    marker: str = ""
    """A glyph to draw at each point, in place of a line through them."""
    sets_range: bool = True
    """Whether the y-axis makes room for it. If not, what lies beyond the axis is drawn along the edge."""


@dataclass(frozen=True)
class AxisMarks:
    """A glyph to draw on the x-axis at each of the positions `x`."""

    x: np.ndarray
    glyph: str
    style: str


@dataclass(frozen=True)
class Plot:
    """What to draw. Later series cover earlier ones, and so do later marks."""

    series: Sequence[Series]
    window: tuple[float, float]
    """The range of the x-axis."""
    palette: Palette
    log: bool = False
    """Whether the y-axis is to be logarithmic, if the values allow it."""
    x_is_time: bool = False
    """Whether x is in seconds, to be labelled as in `1h30m`."""
    marks: Sequence[AxisMarks] = field(default_factory=list)
    y_limits: tuple[float, float] | None = None
    """The range of the y-axis. By default it is that of the values in view."""


@cache
def style_of(style: str, background: str = "") -> Style:
    """Parse a Rich style and give it a background. The result is cached, since every cell needs one."""
    return Style.parse(style or "none") + Style(bgcolor=background or None)


def has_room(width: int, height: int) -> bool:
    """Return whether a plot fits into this many cells."""
    return width >= MIN_WIDTH and height >= MIN_HEIGHT


class DrawnPlot:
    """A plot drawn into `width` by `height` cells, which include the axes and their labels."""

    rows: int
    """The lines of the plotting area. The x-axis and its labels take two more."""
    columns: int
    """The width of the plotting area."""
    left: int
    """The cells to the left of the plotting area, which hold the y-axis and its labels."""
    log: bool
    """Whether the y-axis is logarithmic."""
    glyphs: np.ndarray
    """The character in each cell of the plotting area, and of the two lines below it."""

    def __init__(self, plot: Plot, width: int, height: int) -> None:
        self.plot = plot
        self.rows = max(height - 2, 1)
        visible = [self._in_view(series) for series in plot.series]
        self.log = plot.log and self._suits_log_axis(visible)
        if self.log:
            visible = [replace(each, y=np.log10(np.where(each.y > 0, each.y, np.nan))) for each in visible]
        self._low, self._high = self._y_range(visible)
        self._y_labels = self._y_labels_by_row()
        self.left = max([4, *map(len, self._y_labels.values())]) + 1
        self.columns = max(width - self.left, 1)

        self.glyphs = np.full((self.rows + 2, self.columns), " ")
        self._styles = np.full((self.rows + 2, self.columns), "", object)
        for series in visible:
            if series.marker:
                self._draw_points(series)
            else:
                self._draw_line(series)
        for series in plot.series:
            self._put(0, series.x[~np.isfinite(series.y)], NOT_FINITE, f"bold {plot.palette.bad}")
        self._draw_x_axis()
        self._lines = [self._segments(row) for row in range(self.rows + 2)]

    def _in_view(self, series: Series) -> Series:
        """Cut a series to the window, and make each of its values either NaN or safe to compute with."""
        start = np.searchsorted(series.x, self.plot.window[0])
        end = np.searchsorted(series.x, self.plot.window[1], "right")
        # A line needs one more point on each side, to reach the window's edges.
        part = slice(start, end) if series.marker else slice(max(start - 1, 0), end + 1)
        y = series.y[part]
        if not -_MAX_MAGNITUDE < y.min(initial=0) <= y.max(initial=0) < _MAX_MAGNITUDE:
            y = np.where(np.isfinite(y), y.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE), np.nan)
        return replace(series, x=series.x[part], y=y)

    @staticmethod
    def _suits_log_axis(visible: list[Series]) -> bool:
        # A negative reward rules it out. Zeros, such as a last learning rate, are only left undrawn.
        has_negative = any((series.y < 0).any() for series in visible)
        return not has_negative and any((series.y > 0).any() for series in visible)

    def _y_range(self, visible: list[Series]) -> tuple[float, float]:
        extremes = []
        for series in (each for each in visible if each.sets_range):
            y = series.y
            if not series.marker:  # a line counts only as far as the window's edges
                y = np.concatenate(raster.spans(series.x, y, np.array(self.plot.window, float)))
            extremes += [*y[np.isfinite(y)]]
        low, high = self.plot.y_limits or (float(min(extremes, default=0)), float(max(extremes, default=1)))
        if high - low > max(abs(high) * 1e-6, 1 / _MAX_MAGNITUDE):
            return low, high

        # The values are all the same, so the range is widened around them.
        if self.log:
            return low - 0.1, high + 0.1
        margin = abs(high) * 0.1 if abs(high) > 1e-290 else 1
        if low == 0:
            return 0, high + margin
        return low - margin, high + margin

    def _y_labels_by_row(self) -> dict[int, str]:
        choose_ticks = ticks.logarithmic if self.log else ticks.linear
        max_ticks = min(max(self.rows // 2, 2), 10)
        return {
            int(self._dots_from_top(value) + 0.5) // DOTS_DOWN: label
            for value, label in choose_ticks(self._low, self._high, max_ticks)
        }

    def _dots_from_top(self, y: np.ndarray | float) -> np.ndarray:
        return np.clip((self._high - y) / (self._high - self._low), 0, 1) * (self.rows * DOTS_DOWN - 1)

    def column_of(self, x: np.ndarray | float) -> np.ndarray:
        """Return the column of the plotting area in which `x` falls."""
        start, end = self.plot.window
        return np.minimum((x - start) / (end - start) * self.columns, self.columns - 1).astype(int)

    def edges(self, per_column: int = 1) -> np.ndarray:
        """Return the x at each boundary of the columns, when each is divided into `per_column` parts."""
        return np.linspace(*self.plot.window, self.columns * per_column + 1)

    def _draw_line(self, series: Series) -> None:
        low, high = raster.spans(series.x, series.y, self.edges(DOTS_ACROSS))
        bits = raster.dots(self._dots_from_top(high), self._dots_from_top(low), self.rows)
        cells = np.nonzero(bits)
        self.glyphs[cells] = (bits[cells] + raster.BRAILLE).astype(np.uint32).view("U1")
        self._styles[cells] = series.colour

    def _draw_points(self, series: Series) -> None:
        finite = np.isfinite(series.y)
        rows = np.round(self._dots_from_top(series.y[finite])).astype(int) // DOTS_DOWN
        self._put(rows, series.x[finite], series.marker, series.colour)

    def _put(self, row: int | np.ndarray, x: np.ndarray, glyph: str, style: str) -> None:
        """Draw a glyph at each `x` that is in the window."""
        start, end = self.plot.window
        columns = self.column_of(x[(x >= start) & (x <= end)])
        self.glyphs[row, columns] = glyph
        self._styles[row, columns] = style

    def _draw_x_axis(self) -> None:
        plot = self.plot
        axis_row = self.rows
        label_row = self.rows + 1
        self.glyphs[axis_row] = "─"
        self._styles[axis_row] = plot.palette.line
        self._styles[label_row] = plot.palette.muted

        max_ticks = max(self.columns // 12, 3)
        if plot.x_is_time:
            x_ticks = ticks.clock(*plot.window, max_ticks)
        else:
            x_ticks = ticks.linear(*plot.window, max_ticks, integers=True)
        first_free_column = 0
        for value, label in x_ticks:
            column = int(self.column_of(value))
            start = min(max(column - len(label) // 2, 0), self.columns - len(label))
            if start >= first_free_column:  # a tick whose label would touch the last one is left out
                self.glyphs[axis_row, column] = "┬"
                self.glyphs[label_row, start : start + len(label)] = list(label)
                first_free_column = start + len(label) + 1
        for marks in plot.marks:
            self._put(axis_row, marks.x, marks.glyph, marks.style)

    def _segments(self, row: int) -> list[Segment]:
        """Join a row's y label, its piece of the y-axis, and its cells."""
        palette = self.plot.palette
        label = self._y_labels.get(row, "")
        if row < self.rows:
            y_axis = "┤" if label else "│"
        elif row == self.rows:
            y_axis = "└"
        else:
            y_axis = " "
        segments = [
            Segment(label.rjust(self.left - 1), style_of(palette.muted)),
            Segment(y_axis, style_of(palette.line)),
        ]
        text = "".join(self.glyphs[row])
        start = 0
        for style, cells in groupby(self._styles[row]):
            end = start + len(list(cells))
            segments.append(Segment(text[start:end], style_of(style)))
            start = end
        return segments

    def lines(self, cursor: float | None = None) -> list[list[Segment]]:
        """Return the lines of text, with a vertical rule at the x of `cursor` if that is in view."""
        if cursor is None or not self.plot.window[0] <= cursor <= self.plot.window[1]:
            return self._lines
        palette = self.plot.palette
        column = int(self.column_of(cursor))
        cuts = [self.left + column, self.left + column + 1, self.left + self.columns + 1]
        lines = []
        for row, segments in enumerate(self._lines[: self.rows]):
            before, _, after = Segment.divide(segments, cuts)
            glyph, style = self.glyphs[row, column], self._styles[row, column]
            if glyph == " ":
                glyph, style = "│", palette.line
            lines.append([*before, Segment(str(glyph), style_of(style, palette.surface)), *after])
        return lines + self._lines[self.rows :]
