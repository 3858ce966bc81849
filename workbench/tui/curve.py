"""A metric against the step. The only file that knows textual-plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Vertical
from textual.widgets import Static
from textual_plot import HiResMode, NumericAxisFormatter, PlotWidget

from workbench.tui.palette import BAD
from workbench.tui.thinning import thin
from workbench.views.text import number


@dataclass(frozen=True)
class Series:
    label: str
    colour: str
    steps: Sequence[int]
    values: Sequence[float]
    marked: bool = False


class _Ticks(NumericAxisFormatter):
    def __init__(self, most: int, whole: bool = False) -> None:
        self.most, self.whole = max(most, 2), whole

    def get_ticks(self, min_: float, max_: float, max_ticks: int = 8) -> list[float]:
        ticks = super().get_ticks(min_, max_, self.most)
        if len(ticks) < 2:
            ticks = super().get_ticks(min_, max_, self.most + 2)
        return [tick for tick in ticks if not self.whole or tick == int(tick)]

    def get_labels_for_ticks(self, ticks: Sequence[float]) -> list[str]:
        if 1e4 <= max(map(abs, ticks), default=0) < 1e9:
            return [f"{tick / 1000:g}k" if tick else "0" for tick in ticks]
        return [number(round(tick, 18) + 0.0, 5) for tick in ticks]


class _Plot(PlotWidget, can_focus=False):
    def on_mount(self) -> None:
        self.margin_top, self.margin_bottom, self.margin_left = 1, 1, 7


class Curve(Vertical):
    DEFAULT_CSS = """
    Curve { layers: plot title; }
    Curve > _Plot { layer: plot; }
    Curve > Static { layer: title; height: 1; padding-left: 7; text-wrap: nowrap; text-overflow: ellipsis; }
    Curve _Plot > .plot--axis { color: $panel-lighten-2; }
    Curve _Plot > .plot--tick { color: $foreground-darken-3; text-style: none; }
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.series: Sequence[Series] = ()

    def compose(self) -> ComposeResult:
        yield _Plot(allow_pan_and_zoom=False)
        yield Static()  # the legend, over the top margin that the library insists on

    def show(self, *series: Series) -> None:
        self.series = series
        self._draw()

    def on_resize(self) -> None:
        self._draw()

    def _draw(self) -> None:
        if self.size.width < 16 or self.size.height < 5:
            return
        plot = self.query_one(_Plot)
        plot.clear()
        points = []
        for series in self.series:
            values = np.array(series.values, float)
            kept = thin(values, 2 * self.size.width)
            points.append((series, np.array(series.steps, float)[kept], values[kept]))
        finite = np.concatenate([y[np.isfinite(y)] for _, _, y in points] or [[]])
        low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 1.0)
        margin = max((high - low) * 0.05, abs(high) * 0.01) or 1.0
        limits = max(low - margin, 0) if low >= 0 else low - margin, high + margin
        plot.set_ylimits(*limits)
        plot.set_xlimits(0, max([10.0, *(x[-1] * 1.01 for _, x, _ in points if len(x))]))
        plot.set_x_formatter(_Ticks(self.size.width // 12, whole=True))
        ticks = _Ticks(self.size.height // 3)
        plot.set_y_formatter(ticks)
        # The library cuts a label to the margin, which would make it another number.
        plot.margin_left = max([7, *(len(label) + 1 for label in ticks.get_ticks_and_labels(*limits)[1])])
        # A cell has one colour: the first series' line goes over the others, and marks over all lines.
        for series, x, y in reversed(points):
            self._line(plot, series, x, y)
        legend = Text()
        for series, x, y in points:
            if series.marked:
                plot.scatter(x, y, marker="●", marker_style=series.colour)
            bad = x[~np.isfinite(y)]
            plot.scatter(bad, np.full(len(bad), high + margin / 2), marker="×", marker_style=BAD)
            legend.append(f"{'●' if series.marked else '━'} {series.label}  ", series.colour)
        if any(not np.isfinite(y).all() for _, _, y in points):
            legend.append("× not finite", BAD)
        self.query_one(Static).update(legend)

    @staticmethod
    def _line(plot: PlotWidget, series: Series, x: np.ndarray, y: np.ndarray) -> None:
        bad = ~np.isfinite(y)
        # Drawn in pieces, since the library would bridge a gap as if nothing had happened.
        for piece in np.split(np.arange(len(y)), np.flatnonzero(bad)):
            piece = piece[~bad[piece]]
            if len(piece):
                draw = np.repeat(piece, 2) if len(piece) == 1 else piece
                plot.plot(x[draw], y[draw], line_style=series.colour, hires_mode=HiResMode.BRAILLE)
