"""One metric's chart."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rich.text import Text
from textual import events
from textual.message import Message

from workbench.tui.canvas import Canvas, Line
from workbench.tui.watched import Watched
from workbench.views import charts, metrics
from workbench.views.plot import Picture
from workbench.views.text import inline

SMALLEST = (14, 3)


class Chart(Canvas):
    @dataclass
    class Clicked(Message):
        chart: "Chart"
        column: int

    def __init__(self, watched: Watched, has_legend: bool = False, **options: Any) -> None:
        super().__init__(watched, classes="panel", **options)
        self.has_legend, self.note = has_legend, ""
        self.metric = ""
        """With no metric of its own, it follows the chosen one."""
        self.picture: Picture | None = None
        self._drawn_from: object = None

    def draw(self, width: int, height: int) -> Iterable[Line]:
        watched, palette = self.watched, self.palette
        if not watched.runs:
            self.entitle(Text())
            return []
        name, framing = self.metric or watched.metric, watched.framing
        versions = [(run, run.version) for run in watched.runs]
        if self._drawn_from != (source := (name, framing, versions, watched.index, palette, width, height)):
            self._drawn_from, self.picture = source, None
            arguments = name, watched.runs, watched.run, framing, palette
            self._legend = charts.legend(*arguments) if self.has_legend else None
            if width >= SMALLEST[0] and height >= SMALLEST[1] and any(len(run.steps) for run in watched.runs):
                self.picture = Picture(charts.chart(*arguments), width, height)
        self.entitle(self._title(name), self._legend or Text(self.note, palette.muted))
        if not self.picture:
            waiting = "Waiting for the first step" if watched.reader.is_live else "No step was recorded"
            return [] if len(watched.run.steps) else self.notice(waiting, width, height)
        return self.picture.lines(watched.cursor_x)

    def _title(self, name: str) -> Text:
        watched, palette = self.watched, self.palette
        title = Text.assemble(inline(metrics.label(name), "bold"))
        notes = []
        if self.has_legend:
            notes += [f"by {watched.framing.axis.replace('steps', 'step')}"] + ["zoomed"] * bool(
                watched.framing.zoom
            )
        else:
            value = watched.value(watched.run, name)
            colour = palette.series(watched.index) if len(watched.runs) > 1 else palette.of_metric(name)
            title.append(f" {metrics.written(name, value)}", palette.of_value(value, colour))
        if name in watched.framing.log and self.picture:
            notes.append("log axis" if self.picture.log else "no log axis: not all positive")
        return title.append(" " * bool(notes) + " · ".join(notes), palette.muted)

    def on_click(self, event: events.Click) -> None:
        if self.picture and (column := event.x - self.gutter.left - self.picture.left) >= 0:
            self.post_message(self.Clicked(self, min(column, self.picture.columns - 1)))

    async def on_mouse_scroll_up(self) -> None:
        await self.app.run_action("zoom(0.7)", self.screen.focused)

    async def on_mouse_scroll_down(self) -> None:
        await self.app.run_action("zoom(1.43)", self.screen.focused)
