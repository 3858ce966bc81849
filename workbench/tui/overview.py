"""The two views of charts: the overview of a run, and the grid of all its curves."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Grid, Horizontal, Vertical

from workbench.runs.curves import Curves
from workbench.tui.banner import status_text
from workbench.tui.canvas import Canvas, Line, clickable, left_and_right
from workbench.tui.chart import Chart
from workbench.tui.chart_pane import ChartPane
from workbench.tui.log import LogLines
from workbench.tui.parameters import ParameterTable
from workbench.tui.table import CursorTable, TableColumn
from workbench.views import evaluations, metrics, trials
from workbench.views.alerts import alerts, as_text
from workbench.views.palette import Palette
from workbench.views.runs import step_events
from workbench.views.settings import differing
from workbench.views.text import inline

SIDE_CHARTS = 3
HEADLINE_METRICS = ("reward", "eval_reward", "kl", "loss", "eval_loss", "accuracy", "eval_accuracy")
"""The metrics whose values stand above the charts, before the scores."""
HEADLINE_SETUP = ("grad_norm", "lr", "speed", "loss_scale")
"""Those that follow the scores. On a narrow screen the last are left out."""
MIN_GRID_CHART_WIDTH = 38
MIN_GRID_CHART_HEIGHT = 9
MAX_GRID_SIDE = 4
_SETTING_PREFIX = "setting:"  # keeps the key of a setting's column apart from a metric's


class _LabelledValue(NamedTuple):
    label: str
    value: str
    colour: str


class MetricValues(Canvas):
    """Two lines with the main metrics' labels and values: the newest, or those at the cursor."""

    FOLLOWS_CURSOR = True

    def _labelled_values(self) -> list[_LabelledValue]:
        watched = self.watched
        palette = self.palette
        run = watched.run
        cells = []
        if watched.cursor is not None and len(run.steps):
            entry = watched.reader.metrics[run.index_of(watched.cursor)]
            step = " · ".join([f"{entry['step']:,}", *step_events(watched.reader, entry)])
            cells.append(_LabelledValue("at step", step, palette.text))

        hidden = ("loss", "eval_loss") if metrics.leads_with_reward(run) else ()
        wanted = [watched.metric, f"eval_{watched.metric}"]
        charted = filter(evaluations.is_result, watched.metrics)
        scores = [name for name in charted if name not in HEADLINE_METRICS]
        wanted += [name for name in (*HEADLINE_METRICS, *scores, *HEADLINE_SETUP) if name not in hidden]
        recorded = [name for name in dict.fromkeys(wanted) if evaluations.has_values(run, name)]
        for name in recorded or [watched.metric]:
            value = watched.value(run, name)
            colour = palette.of_value(value, palette.of_metric(name))
            cells.append(_LabelledValue(metrics.label(name), metrics.formatted(name, value), colour))
        return cells

    def draw(self, width: int, height: int) -> Iterator[Line]:
        cells = self._labelled_values()
        # Each cell is followed by a gap of 2, which the last one does not need.
        widths = [max(len(cell.label), len(cell.value), 8) + 2 for cell in cells]
        while sum(widths) - 2 > width and len(widths) > 1:
            widths.pop()
        spare = min((width + 2 - sum(widths)) // len(widths), 10)
        labels = Text()
        values = Text()
        for cell, cell_width in zip(cells, widths, strict=False):
            labels.append_text(inline(cell.label.ljust(cell_width + spare), self.palette.muted))
            values.append_text(inline(cell.value.ljust(cell_width + spare), f"bold {cell.colour}"))
        yield labels[:width]
        yield values[:width]


class RunComparison(CursorTable, can_focus=False):
    """A line for each overlaid run, with its values and the settings in which it differs from the others."""

    FOLLOWS_CURSOR = True

    def on_mount(self) -> None:
        self._take_runs()

    def _take_runs(self) -> None:
        """Fit the table to the runs, which grow in number as a sweep starts its trials."""
        runs = self.watched.runs
        self._run_count = len(runs)
        self.styles.height = len(runs) + 1
        self.varied = list(trials.varied_values(runs[0])) if trials.shared_sweep(runs) else []
        self.settings = {
            key: [trials.varied_values(run).get(key, "-") for run in runs] for key in self.varied
        }
        for key, values in differing([run.reader for run in runs]).items():
            self.settings.setdefault(key, values)

    def change_key(self) -> object:
        return [trials.is_dropped(run) for run in self.watched.runs]

    def draw(self, width: int, height: int) -> Sequence[Curves]:
        if self._run_count != len(self.watched.runs):
            self._take_runs()
        return list(self.watched.runs)

    def redraw(self, width: int, height: int) -> None:
        super().redraw(width, height)
        self.cursor = self.watched.front_index
        self.call_after_refresh(self.scroll_to_cursor)  # not all the runs may fit

    def columns(self) -> Sequence[TableColumn]:
        watched = self.watched
        name_width = max(len(run.reader.run.name) for run in watched.runs) + 2
        step_heading = "step" if watched.cursor is None else "at step"
        columns = [
            TableColumn("name", "  run", min(name_width, 16), max_width=name_width),
            TableColumn("status", "status", 10, dispensability=2),
            self.number_column("step", step_heading, 7),
        ]
        deciding = watched.run.reader.best_key
        for metric in dict.fromkeys([watched.metric, f"eval_{watched.metric}", deciding]):
            if metric in watched.metrics or any(metric in run.names for run in watched.runs):
                label = metrics.label(metric)
                columns.append(self.number_column(metric, label, max(len(label), 7)))
        for index, (key, values) in enumerate(self.settings.items()):
            width = min(max(map(len, [key, *values])), 30)
            # A sweep's own settings, or else the first that differs, matter more than the status.
            dispensability = 1 if index == 0 or key in self.varied else 3
            columns.append(TableColumn(_SETTING_PREFIX + key, key, width, dispensability=dispensability))
        return columns

    def cell(self, row: Curves, key: str, width: int) -> Text:
        watched = self.watched
        index = watched.runs.index(row)
        colour = self.palette.series(index)
        if key == "name":
            if row is watched.run:
                return inline(f"▸ {row.reader.run.name}", f"bold {colour}")
            return inline(f"━ {row.reader.run.name}", colour)
        if key == "status":
            if row.reader.status == "stopped" and trials.is_dropped(row):
                return Text("■ dropped", self.palette.muted)
            return status_text(row.reader, self.palette)
        if key.startswith(_SETTING_PREFIX):
            return inline(self.settings[key.removeprefix(_SETTING_PREFIX)][index])
        value = watched.value(row, key)
        if key == "step":
            return Text("-" if value is None else f"{value:,.0f}")
        return Text(metrics.formatted(key, value), f"bold {colour}")


def alerts_page(run: Curves, palette: Palette) -> Text:
    """Write all of a run's alerts in full, for a screen of their own."""
    paragraphs = [as_text(alert, palette) for alert in alerts(run)]
    return Text("\n\n").join(paragraphs) if paragraphs else Text("Nothing looks wrong.")


class AlertLines(Canvas):
    """The alerts above the charts, a line each. Only the cause of a failure may take more."""

    def _key_hint(self, keys: str, meaning: str) -> Text:
        return Text.assemble((keys, f"bold {self.palette.orange}"), (f" {meaning}", self.palette.muted))

    def draw(self, width: int, height: int) -> list[Text]:
        lines: list[Text] = []
        is_abridged = False
        offers_rows = self.watched.metric == "loss"  # the spike key works on the chosen metric
        for index, alert in enumerate(alerts(self.watched.run)):
            text = as_text(alert, self.palette)
            if index == 0 and self.watched.reader.outcome.error:
                lines += text.wrap(self.app.console, width)
                continue
            if alert.may_be_data and offers_rows:
                text.append("  ").append_text(self._key_hint("s ⏎", "its rows"))
                offers_rows = False  # once is enough
            if text.cell_len > width:
                text = as_text(replace(alert, advice=""), self.palette)
                is_abridged |= bool(alert.advice)
            lines.append(text)

        max_lines = max(self.app.size.height // 5, 1)
        if is_abridged or len(lines) > max_lines or any(line.cell_len > width for line in lines):
            lines = lines[:max_lines]
            more = clickable(self._key_hint("a", "more"), "screen.alerts")
            lines[-1] = left_and_right(lines[-1], more, width)
        return lines

    def show(self) -> None:
        """Take the height of the lines, and hide when there are none."""
        # A hidden widget has no size of its own, so the width comes from the screen's.
        lines = self.draw(max(self.app.size.width - self.gutter.width, 1), 0)
        self.display = bool(lines)
        self.styles.height = len(lines)
        super().show()

    def on_resize(self) -> None:
        self.show()


def _assign_metrics(charts: Sequence[Chart], names: Sequence[str]) -> None:
    """Give each chart a metric, in order, and hide the charts that are left over."""
    for index, chart in enumerate(charts):
        chart.display = index < len(names)
        chart.metric = names[index] if index < len(names) else ""


class OverviewPane(ChartPane):
    """The first view: values, alerts and one large chart. With room it adds small charts and previews."""

    def compose(self) -> ComposeResult:
        watched = self.watched
        is_comparison = watched.is_overlay or watched.sweep
        yield RunComparison(watched) if is_comparison else MetricValues(watched)
        yield AlertLines(watched)
        with Horizontal(id="charts"):
            yield Chart(watched, has_legend=True, id="main-chart")
            yield Vertical(*(Chart(watched) for _ in range(SIDE_CHARTS)), id="side-charts")
        previews = ParameterTable(watched), LogLines(watched)
        for preview in previews:
            preview.can_focus = False
        yield Horizontal(*previews, id="previews")

    def on_mount(self) -> None:
        self.show()

    def show(self) -> None:
        others = [name for name in self.watched.metrics if name != self.watched.metric]
        self.set_class(not others, "-one-metric")
        _assign_metrics(list(self.query("#side-charts Chart").results(Chart)), others)
        super().show()


class CurvesPane(ChartPane):
    """The second view: a grid with a chart for each metric, in pages if they do not all fit."""

    def compose(self) -> ComposeResult:
        yield Grid()

    def on_resize(self) -> None:
        self.show()

    def show(self) -> None:
        """Lay out the page that has the chosen metric."""
        names = self.watched.metrics
        max_columns = min(max(self.size.width // MIN_GRID_CHART_WIDTH, 1), MAX_GRID_SIDE)
        max_rows = min(max(self.size.height // MIN_GRID_CHART_HEIGHT, 1), MAX_GRID_SIDE)
        page_size = max_columns * max_rows
        start = names.index(self.watched.metric) // page_size * page_size
        page = names[start : start + page_size]

        # The grid is as near to a square as the room allows.
        columns = min(max_columns, max(math.ceil(len(page) / max_rows), round(len(page) ** 0.5)))
        grid = self.query_one(Grid)
        grid.styles.grid_size_columns = columns

        mounted = list(self.query(Chart))
        added = [Chart(self.watched) for _ in page[len(mounted) :]]
        charts = mounted + added
        _assign_metrics(charts, page)
        empty_cells = -len(page) % columns
        for index, chart in enumerate(charts):
            chart.styles.column_span = 1 + empty_cells if index == 0 else 1  # the first chart fills them
            chart.set_class(chart.metric == self.watched.metric, "-chosen")
            chart.note = ""
        if len(names) > page_size:
            charts[len(page) - 1].note = f"{start + len(page)} of {len(names)} · ↓ more"
        super().show()
        grid.mount_all(added)  # they draw themselves once they have a size
