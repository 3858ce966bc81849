"""Lines on axes, as rows of text. The dashboard and `wb runs show` draw with it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby

import numpy as np
from rich.segment import Segment
from rich.style import Style

from workbench.views import raster, ticks
from workbench.views.palette import Palette

NOT_FINITE = "×"
_LARGEST = 1e300


@dataclass(frozen=True)
class Line:
    x: np.ndarray
    y: np.ndarray
    colour: str
    marker: str = ""
    """Drawn at each point, in place of a line."""


@dataclass(frozen=True)
class Plot:
    """Later lines are drawn over earlier ones, and later marks over earlier ones on the x-axis."""

    lines: Sequence[Line]
    window: tuple[float, float]
    palette: Palette
    log: bool = False
    is_clock: bool = False
    marks: Sequence[tuple[np.ndarray, str, str]] = field(default_factory=list)
    limits: tuple[float, float] | None = None


@cache
def style_of(look: str, background: str = "") -> Style:
    return Style.parse(look or "none") + Style(bgcolor=background or None)


class Picture:
    def __init__(self, plot: Plot, width: int, height: int) -> None:
        self.plot, self.rows = plot, max(height - 2, 1)
        lines = [(line, *self._in_view(line)) for line in plot.lines]
        # A log axis has no place for a negative reward. A rate of zero is left out.
        self.log = (
            plot.log and not any((y < 0).any() for *_, y in lines) and any((y > 0).any() for *_, y in lines)
        )
        if self.log:
            lines = [(line, x, np.log10(np.where(y > 0, y, np.nan))) for line, x, y in lines]
        self._scale(lines)
        count = min(max(self.rows // 2, 2), 10)
        self._labels = {
            int(self._height(value) + 0.5) // 4: text
            for value, text in (ticks.logarithmic if self.log else ticks.linear)(self.low, self.high, count)
        }
        self.left = max([4, *map(len, self._labels.values())]) + 1
        self.columns = max(width - self.left, 1)
        self.glyphs = np.full((self.rows + 2, self.columns), " ")
        self.looks = np.full((self.rows + 2, self.columns), "", object)
        for line, x, y in lines:
            (self._points if line.marker else self._line)(line, x, y)
        for line in plot.lines:
            self._put(0, line.x[~np.isfinite(line.y)], NOT_FINITE, f"bold {plot.palette.bad}")
        self._axis()
        self._plain = [self._segments(row) for row in range(self.rows + 2)]

    def _in_view(self, line: Line) -> tuple[np.ndarray, np.ndarray]:
        start, end = (
            np.searchsorted(line.x, self.plot.window[0]),
            np.searchsorted(line.x, self.plot.window[1], "right"),
        )
        part = slice(start, end) if line.marker else slice(max(start - 1, 0), end + 1)
        y = line.y[part]
        if not -_LARGEST < y.min(initial=0) <= y.max(initial=0) < _LARGEST:
            y = np.where(np.isfinite(y), y.clip(-_LARGEST, _LARGEST), np.nan)
        return line.x[part], y

    def _scale(self, lines: list[tuple[Line, np.ndarray, np.ndarray]]) -> None:
        extremes = []
        for line, x, y in lines:
            seen = y if line.marker else np.concatenate(raster.spans(x, y, np.array(self.plot.window, float)))
            extremes += [*seen[np.isfinite(seen)]]
        low, high = self.plot.limits or (float(min(extremes, default=0)), float(max(extremes, default=1)))
        if high - low <= max(abs(high) * 1e-6, 1 / _LARGEST):
            margin = 0.1 if self.log else abs(high) * 0.1 if abs(high) > 1e-290 else 1
            low, high = low - margin if low or self.log else 0, high + margin
        self.low, self.high = low, high

    def _height(self, y: np.ndarray | float) -> np.ndarray:
        """In dots from the top."""
        return np.clip((self.high - y) / (self.high - self.low), 0, 1) * (self.rows * 4 - 1)

    def column_of(self, x: np.ndarray | float) -> np.ndarray:
        start, end = self.plot.window
        return np.minimum((x - start) / (end - start) * self.columns, self.columns - 1).astype(int)

    def edges(self, per_column: int = 1) -> np.ndarray:
        return np.linspace(*self.plot.window, self.columns * per_column + 1)

    def _line(self, line: Line, x: np.ndarray, y: np.ndarray) -> None:
        low, high = raster.spans(x, y, self.edges(2))
        bits = raster.dots(self._height(high), self._height(low), self.rows)
        drawn = np.nonzero(bits)
        self.glyphs[drawn] = (bits[drawn] + raster.BRAILLE).astype(np.uint32).view("U1")
        self.looks[drawn] = line.colour

    def _points(self, line: Line, x: np.ndarray, y: np.ndarray) -> None:
        drawn = np.isfinite(y)
        self._put(np.round(self._height(y[drawn])).astype(int) // 4, x[drawn], line.marker, line.colour)

    def _put(self, row: int | np.ndarray, x: np.ndarray, glyph: str, look: str) -> None:
        columns = self.column_of(x[(x >= self.plot.window[0]) & (x <= self.plot.window[1])])
        self.glyphs[row, columns], self.looks[row, columns] = glyph, look

    def _axis(self) -> None:
        plot, count = self.plot, max(self.columns // 12, 3)
        self.glyphs[self.rows], self.looks[self.rows] = "─", plot.palette.line
        self.looks[-1], free = plot.palette.muted, 0
        found = ticks.clock(*plot.window, count) if plot.is_clock else ticks.linear(*plot.window, count, True)
        for value, text in found:
            column = int(self.column_of(value))
            start = min(max(column - len(text) // 2, 0), self.columns - len(text))
            if start >= free:
                self.glyphs[self.rows, column], free = "┬", start + len(text) + 1
                self.glyphs[-1, start : start + len(text)] = list(text)
        for mark in plot.marks:
            self._put(self.rows, *mark)

    def _segments(self, row: int) -> list[Segment]:
        palette, label = self.plot.palette, self._labels.get(row, "")
        rule = ("┤" if label else "│") if row < self.rows else "└" if row == self.rows else " "
        found = [
            Segment(label.rjust(self.left - 1), style_of(palette.muted)),
            Segment(rule, style_of(palette.line)),
        ]
        text, start = "".join(self.glyphs[row]), 0
        for look, run in groupby(self.looks[row]):
            end = start + len(list(run))
            found.append(Segment(text[start:end], style_of(look)))
            start = end
        return found

    def lines(self, cursor: float | None = None) -> list[list[Segment]]:
        if cursor is None or not self.plot.window[0] <= cursor <= self.plot.window[1]:
            return self._plain
        column, palette, lines = int(self.column_of(cursor)), self.plot.palette, []
        for row, plain in enumerate(self._plain[: self.rows]):
            before, _, after = Segment.divide(plain, [self.left + column, self.left + column + 1, 10**6])
            glyph = self.glyphs[row, column]
            look = palette.line if glyph == " " else self.looks[row, column]
            lines.append([*before, Segment(glyph.replace(" ", "│"), style_of(look, palette.surface)), *after])
        return lines + self._plain[self.rows :]
