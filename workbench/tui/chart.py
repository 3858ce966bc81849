"""The widget that shows one metric's chart. `views.charts` decides what is in it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rich.text import Text
from textual import events
from textual.message import Message

from workbench.tui.canvas import Canvas, Line
from workbench.tui.watched import WatchedRuns
from workbench.views import charts, evaluations, metrics
from workbench.views.plot import DrawnPlot, has_room
from workbench.views.text import inline


class Chart(Canvas):
    """A bordered chart. A main one has a legend, and a small one has its metric's value in the title."""

    FOLLOWS_CURSOR = True

    @dataclass
    class Clicked(Message):
        """The user has clicked in this column of the chart's plotting area."""

        chart: "Chart"
        column: int

    def __init__(self, watched: WatchedRuns, has_legend: bool = False, **options: Any) -> None:
        super().__init__(watched, classes="panel", **options)
        self.has_legend = has_legend
        self.metric = ""
        """The metric to draw. If it is empty, the chart follows the one that the user has chosen."""
        self.note = ""
        """Text for the bottom border of a chart that has no legend."""
        self.drawn: DrawnPlot | None = None
        """The plot, if there are steps and room to draw it."""
        self._legend: Text | None = None
        self._drawn_from: object = None

    def draw(self, width: int, height: int) -> Iterable[Line]:
        watched = self.watched
        if not watched.runs:
            self.set_titles(Text())
            return []
        metric = self.metric or watched.metric
        self._update_plot(metric, width, height)
        self.set_titles(self._title(metric), self._legend or Text(self.note, self.palette.muted))
        if self.drawn:
            return self.drawn.lines(watched.cursor_x)
        if len(watched.run.steps):  # there is no room
            return []
        message = "Waiting for the first step" if watched.reader.is_live else "No step was recorded"
        return self.notice(message, width, height)

    def _update_plot(self, metric: str, width: int, height: int) -> None:
        """Draw the plot again if anything that it depends on has changed. Moving the cursor is no change."""
        watched = self.watched
        versions = [(run, run.version) for run in watched.runs]
        inputs = metric, watched.chart_options, versions, watched.front_index, self.palette, width, height
        if inputs == self._drawn_from:
            return
        self._drawn_from = inputs
        arguments = metric, watched.runs, watched.run, watched.chart_options, self.palette
        self._legend = charts.legend(*arguments) if self.has_legend else None
        self.drawn = None
        if has_room(width, height) and any(len(run.steps) for run in watched.runs):
            self.drawn = DrawnPlot(charts.chart(*arguments), width, height)

    def _title(self, metric: str) -> Text:
        watched = self.watched
        palette = self.palette
        options = watched.chart_options
        title = Text.assemble(inline(metrics.label(metric), "bold"))
        notes = []
        if self.has_legend:
            notes.append("by step" if options.axis == "steps" else f"by {options.axis}")
            if options.zoom:
                notes.append("zoomed")
        else:
            value = watched.value(watched.run, metric)
            colour = palette.series(watched.front_index) if watched.is_overlay else palette.of_metric(metric)
            baseline = evaluations.baseline(watched.run, metric)
            if baseline is not None and metric in watched.run.names:
                title.append(f" {metrics.formatted(metric, baseline)} →", palette.muted)
            title.append(f" {metrics.formatted(metric, value)}", palette.of_value(value, colour))
        if metric in options.log and self.drawn:
            notes.append("log axis" if self.drawn.log else "no log axis: not all positive")
        if notes:
            title.append(" " + " · ".join(notes), palette.muted)
        return title

    def on_click(self, event: events.Click) -> None:
        if not self.drawn:
            return
        column = event.x - self.gutter.left - self.drawn.left
        if column >= 0:
            self.post_message(self.Clicked(self, min(column, self.drawn.columns - 1)))

    # The wheel runs the zoom action of the focused pane. One turn up and one down cancel out.
    async def on_mouse_scroll_up(self) -> None:
        await self.app.run_action("zoom(0.7)", self.screen.focused)

    async def on_mouse_scroll_down(self) -> None:
        await self.app.run_action("zoom(1.43)", self.screen.focused)
