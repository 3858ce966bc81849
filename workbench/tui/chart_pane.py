"""The base of the panes that show charts. It handles their keys: the cursor, zoom, smoothing and axes."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from textual.binding import Binding, BindingType

from workbench.runs.spikes import spikes
from workbench.tui.canvas import DrawnWidget
from workbench.tui.chart import Chart
from workbench.tui.pane import Pane
from workbench.tui.step_rows import StepRowsScreen
from workbench.views import evaluations
from workbench.views.charts import AXES, SMOOTHING

MIN_STEPS_IN_VIEW = 8
MAX_NON_FINITE_STOPS = 3
MAX_SPIKE_STOPS = 10
"""The spike key goes through this many stretches that are not finite, and then this many spikes."""
_HIGHER_IS_BETTER = ("reward", "accuracy", "speed", "loss_scale")
_ALL_THE_WAY = 10**9


class ChartPane(Pane, can_focus=True):
    """A pane whose charts share a cursor and their options. An `index` counts the front run's entries."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("right", "move(1)", "cursor", key_display="←→", tooltip="Move the cursor, onto any spike"),
        Binding("left", "move(-1)", show=False),
        Binding(
            "shift+right,full_stop", "nudge(1)", show=False, key_display=", .", tooltip="Move it by one step"
        ),
        Binding("shift+left,comma", "nudge(-1)", show=False),
        Binding(
            "home",
            f"nudge(-{_ALL_THE_WAY})",
            show=False,
            key_display="home end",
            tooltip="Move it to the first or last step",
        ),
        Binding("end", f"nudge({_ALL_THE_WAY})", show=False),
        Binding("s", "spike", "spike", tooltip="Go to the largest spike, then the next"),
        Binding(
            "enter",
            "rows",
            "rows",
            key_display="⏎",
            tooltip="Show the step's data rows, or an evaluation's rows",
        ),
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
        """The position of each of the front run's entries on the x-axis."""
        return self.watched.run.axis(self.watched.chart_options.axis)

    def show(self) -> None:
        watched = self.watched
        options = watched.chart_options
        if options.zoom and watched.cursor is None:  # then the zoomed window follows the newest steps
            old_start, old_end = options.zoom
            _, end = options.extent(watched.runs)
            watched.chart_options = replace(options, zoom=(max(end - old_end + old_start, 0), end))
        super().show()

    def _show_charts(self) -> None:
        """Draw only the widgets that depend on the cursor or the chart options, which keeps keys quick."""
        for widget in self.query(DrawnWidget):
            if widget.FOLLOWS_CURSOR:
                widget.show()

    def _set_options(self, **changes: Any) -> None:
        self.watched.chart_options = replace(self.watched.chart_options, **changes)
        self._show_charts()

    def _set_window(self, start: float, width: float) -> None:
        """Show this part of the x-axis, moved if need be so that it lies within the runs."""
        _, end = self.watched.chart_options.extent(self.watched.runs)
        start = max(min(start, end - width), 0)
        self._set_options(zoom=(start, start + width) if width < end else None)

    def _put_cursor(self, index: int) -> None:
        """Put the cursor on an entry, and centre the window on it if it is out of view."""
        watched = self.watched
        if not len(watched.run.steps):
            return
        index = max(0, min(index, len(watched.run.steps) - 1))
        watched.cursor = int(watched.run.steps[index])
        x = float(self._x[index])
        start, end = watched.window
        if start <= x <= end:
            self._show_charts()
        else:
            self._set_window(x - (end - start) / 2, end - start)

    def _outlier_in_column(self, chart: Chart, index: int) -> int:
        """Return the entry that stands out among those that a chart draws in the same column as this one."""
        if not chart.drawn or not 0 <= index < len(self._x):
            return index
        edges = chart.drawn.edges()
        if not edges[0] <= self._x[index] < edges[-1]:
            return index
        column = chart.drawn.column_of(self._x[index])
        indices, values = self.watched.run.column(chart.metric or self.watched.metric)
        start, end = indices.searchsorted(self._x.searchsorted(edges[column : column + 2]))
        in_column = values[start:end]
        if len(in_column) < 2:
            return index
        finite = np.isfinite(in_column)
        # A value that is not finite stands out most, and otherwise the one that is farthest from the median.
        distances = np.abs(in_column - np.median(in_column)) if finite.all() else ~finite
        return int(indices[start + distances.argmax()])

    def _main_chart(self) -> Chart | None:
        for chart in self.query(Chart):
            if chart.drawn and chart.metric in ("", self.watched.metric):
                return chart
        return None

    def _move_to_evaluation(self, direction: int) -> None:
        """Put the cursor on the next or the previous evaluation. The first entry stands for the baseline."""
        watched = self.watched
        stops = np.append(0, watched.run.column(watched.metric)[0])
        if watched.cursor is None:
            self._put_cursor(int(stops[-1]))
            return
        index = watched.run.index_of(watched.cursor)
        ahead = stops[stops > index] if direction > 0 else stops[stops < index][::-1]
        if len(ahead):
            self._put_cursor(int(ahead[0]))

    def action_move(self, direction: int) -> None:
        """Move the cursor by one column of the main chart and at least one entry, or by one evaluation."""
        watched = self.watched
        chart = self._main_chart()
        if not chart or not chart.drawn or not len(self._x):
            return
        if evaluations.is_evaluation(watched.metric) and watched.metric in watched.run.names:
            self._move_to_evaluation(direction)
            return
        edges = chart.drawn.edges()
        x = watched.cursor_x
        if x is None or watched.cursor is None:  # the cursor starts on the last entry in view
            self._put_cursor(int(self._x.searchsorted(edges[-1], "right")) - 1)
            return

        def first_entry_of(column: int) -> int:
            return int(self._x.searchsorted(edges[min(max(column, 0), len(edges) - 1)]))

        column = int(edges.searchsorted(x, "right")) - 1
        index = watched.run.index_of(watched.cursor)
        if direction > 0:
            target = max(first_entry_of(column + 1), index + 1)
        else:
            target = min(first_entry_of(column), index) - 1
        self._put_cursor(self._outlier_in_column(chart, target))

    def on_chart_clicked(self, message: Chart.Clicked) -> None:
        if drawn := message.chart.drawn:
            index = int(self._x.searchsorted(drawn.edges()[message.column]))
            self._put_cursor(self._outlier_in_column(message.chart, index))

    def action_nudge(self, entries: int) -> None:
        """Move the cursor by this many entries. With no cursor, count from the newest."""
        cursor = self.watched.cursor
        self._put_cursor(self.watched.run.index_of(np.inf if cursor is None else cursor) + entries)

    def action_spike(self) -> None:
        """Move the cursor to the next place worth a look: where the metric is not finite, then its spikes."""
        watched = self.watched
        indices, values = watched.run.column(watched.metric)
        not_finite = ~np.isfinite(values)
        follows_not_finite = np.append(False, not_finite[:-1])
        positions = np.flatnonzero(not_finite & ~follows_not_finite)[:MAX_NON_FINITE_STOPS].tolist()
        is_score = evaluations.is_result(watched.metric) and not watched.metric.endswith("loss")
        if is_score or watched.metric in _HIGHER_IS_BETTER:  # its trouble is a dip
            values = -values
        positions += [spike.index for spike in spikes(values)[:MAX_SPIKE_STOPS]]
        stops = [int(indices[position]) for position in positions]
        if not stops:
            self.notify("This curve has no spike.")
            return
        current = None if watched.cursor is None else watched.run.index_of(watched.cursor)
        if current in stops:
            self._put_cursor(stops[(stops.index(current) + 1) % len(stops)])
        else:
            self._put_cursor(stops[0])

    async def action_rows(self) -> None:
        """Open the rows of the step under the cursor, or of the newest: held-out ones for an evaluation."""
        watched = self.watched
        if evaluations.is_evaluation(watched.metric):
            watched.evaluated_step = np.inf if watched.cursor is None else watched.cursor
            await self.run_action("screen.view('evals')")
        elif len(watched.run.steps):
            self.action_nudge(0)
            self.app.push_screen(StepRowsScreen(self.watched))

    def action_zoom(self, factor: float) -> None:
        """Multiply the window's width by `factor`: around the cursor, or else keeping its right edge."""
        if not len(self._x):
            return
        start, end = self.watched.window
        mean_step = float(self._x[-1]) / len(self._x)
        width = max((end - start) * factor, mean_step * MIN_STEPS_IN_VIEW, 1)
        x = self.watched.cursor_x
        self._set_window(end - width if x is None else x - width / 2, width)

    def action_smooth(self) -> None:
        """Go to the next level of smoothing."""
        level = SMOOTHING.index(self.watched.chart_options.smoothing)
        self._set_options(smoothing=SMOOTHING[(level + 1) % len(SMOOTHING)])

    def action_log(self) -> None:
        """Switch the logarithmic axis of the chosen metric on or off."""
        self._set_options(log=self.watched.chart_options.log ^ {self.watched.metric})

    def action_axis(self) -> None:
        """Go to the next x-axis that all the runs have, and keep the same steps in view."""
        watched = self.watched
        options = watched.chart_options
        available = [
            axis
            for axis in AXES
            if axis in ("steps", options.axis) or all(axis in run.names for run in watched.runs)
        ]
        axis = available[(available.index(options.axis) + 1) % len(available)]
        zoom = None
        if options.zoom and len(self._x):
            start, end = np.interp(options.zoom, self._x, watched.run.axis(axis)).tolist()
            if start < end:
                zoom = start, end
        self._set_options(axis=axis, zoom=zoom)

    def action_metric(self, direction: int) -> None:
        """Choose the next or the previous metric."""
        names = self.watched.metrics
        self.watched.chosen_metric = names[(names.index(self.watched.metric) + direction) % len(names)]
        self.show()

    def action_reset(self) -> None:
        """Drop the cursor and the zoom."""
        self.watched.cursor = None
        self._set_options(zoom=None)
