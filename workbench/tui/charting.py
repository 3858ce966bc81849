"""The keys of the views that have charts: the cursor, zoom, smoothing and the axes."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from textual.binding import Binding, BindingType

from workbench.runs.spikes import spikes
from workbench.tui.canvas import Drawn
from workbench.tui.chart import Chart
from workbench.tui.pane import Pane
from workbench.tui.step_rows import StepRows
from workbench.views.charts import AXES, SMOOTHING

FEWEST_STEPS = 8


class Charting(Pane, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("right", "move(1)", "cursor", key_display="←→", tooltip="Move the cursor, onto any spike"),
        Binding("left", "move(-1)", show=False),
        Binding("shift+right,full_stop", "nudge(1)", "", False, ", .", tooltip="Move it by one step"),
        Binding("shift+left,comma", "nudge(-1)", show=False),
        Binding(
            "home", "nudge(-1000000000)", "", False, "home end", tooltip="Move it to the first or last step"
        ),
        Binding("end", "nudge(1000000000)", show=False),
        Binding("s", "spike", "spike", tooltip="Go to the largest spike, then the next"),
        Binding("enter", "rows", "rows", key_display="⏎", tooltip="Show the step's data rows"),
        Binding("plus,equals_sign", "zoom(0.5)", "zoom", key_display="+-", tooltip="Zoom around the cursor"),
        Binding("minus", "zoom(2)", show=False),
        Binding("m", "smooth", "smooth", tooltip="Smooth more, then not at all"),
        Binding("l", "log", "log", tooltip="Switch the logarithmic axis"),
        Binding("x", "axis", "axis", tooltip="Steps, tokens or time on the x-axis"),
        Binding("down", "metric(1)", "metric", key_display="↑↓", tooltip="Choose the metric"),
        Binding("up", "metric(-1)", show=False),
        Binding("escape", "reset", "reset", key_display="esc", tooltip="Drop the cursor and the zoom"),
    ]

    @property
    def _x(self) -> np.ndarray:
        return self.watched.run.axis(self.watched.framing.axis)

    def show(self) -> None:
        watched = self.watched
        if (zoom := watched.framing.zoom) and watched.cursor is None:  # it keeps to the newest steps
            end = watched.framing.extent(watched.runs)[1]
            watched.framing = replace(watched.framing, zoom=(max(end - zoom[1] + zoom[0], 0), end))
        super().show()

    def _frame(self, **changes: Any) -> None:
        self.watched.framing = replace(self.watched.framing, **changes)
        for widget in self.query("Chart, Vitals, RunComparison").results(Drawn):
            widget.show()

    def _window_at(self, start: float, width: float) -> None:
        end = self.watched.framing.extent(self.watched.runs)[1]
        start = max(min(start, end - width), 0)
        self._frame(zoom=(start, start + width) if width < end else None)

    def _go(self, index: int) -> None:
        watched = self.watched
        if not len(watched.run.steps):
            return
        index = max(0, min(index, len(watched.run.steps) - 1))
        watched.cursor = int(watched.run.steps[index])
        start, end = watched.framing.window(watched.runs)
        if start <= (x := float(self._x[index])) <= end:
            self._frame()
        else:
            self._window_at(x - (end - start) / 2, end - start)

    def _go_to_column(self, chart: Chart, index: int) -> None:
        """Of the steps drawn in the same column as this one, go to the one that stands out."""
        if (
            chart.picture
            and 0 <= index < len(self._x)
            and (column := chart.picture.column_of(self._x[index])) >= 0
        ):
            edges = chart.picture.edges()
            indices, values = self.watched.run.column(chart.metric or self.watched.metric)
            start, end = indices.searchsorted(self._x.searchsorted(edges[column : column + 2]))
            if end - start > 1 and edges[0] <= self._x[index] < edges[-1]:
                part = values[start:end]
                apart = np.abs(part - np.median(part)) if np.isfinite(part).all() else ~np.isfinite(part)
                index = indices[start + apart.argmax()]
        self._go(int(index))

    def action_move(self, direction: int) -> None:
        watched = self.watched
        chart = next(
            (each for each in self.query(Chart) if each.picture and each.metric in ("", watched.metric)), None
        )
        if not chart or not chart.picture:
            return
        edges = chart.picture.edges()
        if (x := watched.cursor_x) is None:
            return self._go(int(self._x.searchsorted(edges[-1], "right")) - 1)
        column, index = int(edges.searchsorted(x, "right")) - 1, watched.run.index_of(watched.cursor or 0)
        beyond = int(self._x.searchsorted(edges[min(max(column + (direction > 0), 0), len(edges) - 1)]))
        self._go_to_column(chart, max(beyond, index + 1) if direction > 0 else min(beyond, index) - 1)

    def on_chart_clicked(self, message: Chart.Clicked) -> None:
        if picture := message.chart.picture:
            self._go_to_column(message.chart, int(self._x.searchsorted(picture.edges()[message.column])))

    def action_nudge(self, steps: int) -> None:
        run, cursor = self.watched.run, self.watched.cursor
        self._go(run.index_of(np.inf if cursor is None else cursor) + steps)

    def action_spike(self) -> None:
        run, name = self.watched.run, self.watched.metric
        indices, values = run.column(name)
        bad = ~np.isfinite(values)
        breaks = np.flatnonzero(bad & ~np.append(False, bad[:-1]))[:3]
        signed = -values if name in ("reward", "accuracy", "speed", "loss_scale") else values
        found = indices[[*breaks, *(spike.index for spike in spikes(signed)[:10])]].tolist()
        if not found:
            return self.notify("This curve has no spike.")
        now = -1 if self.watched.cursor is None else run.index_of(self.watched.cursor)
        self._go(found[(found.index(now) + 1) % len(found) if now in found else 0])

    def action_rows(self) -> None:
        if len(self.watched.run.steps):
            self.action_nudge(0)
            self.app.push_screen(StepRows(self.watched))

    def action_zoom(self, factor: float) -> None:
        watched = self.watched
        if not len(self._x):
            return
        start, end = watched.framing.window(watched.runs)
        width = max((end - start) * factor, float(self._x[-1]) / len(self._x) * FEWEST_STEPS, 1)
        x = watched.cursor_x
        self._window_at(end - width if x is None else x - width / 2, width)

    def action_smooth(self) -> None:
        self._frame(
            smoothing=SMOOTHING[(SMOOTHING.index(self.watched.framing.smoothing) + 1) % len(SMOOTHING)]
        )

    def action_log(self) -> None:
        self._frame(log=self.watched.framing.log ^ {self.watched.metric})

    def action_axis(self) -> None:
        framing, runs = self.watched.framing, self.watched.runs
        axes = [
            axis for axis in AXES if axis in (AXES[0], framing.axis) or all(axis in run.names for run in runs)
        ]
        axis, zoom = axes[(axes.index(framing.axis) + 1) % len(axes)], None
        if framing.zoom and len(self._x):
            start, end = np.interp(framing.zoom, self._x, self.watched.run.axis(axis)).tolist()
            zoom = (start, end) if start < end else None
        self._frame(axis=axis, zoom=zoom)

    def action_metric(self, direction: int) -> None:
        names = self.watched.metrics
        self.watched.chosen_metric = names[(names.index(self.watched.metric) + direction) % len(names)]
        self.show()

    def action_reset(self) -> None:
        self.watched.cursor = None
        self._frame(zoom=None)
