"""The first two views: the run at a glance, and all its curves."""

import math
from collections.abc import Iterator

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Grid, Horizontal, Vertical

from workbench.tui.alerts import Alerts
from workbench.tui.canvas import Canvas, Line
from workbench.tui.chart import Chart
from workbench.tui.charting import Charting
from workbench.tui.comparison import RunComparison
from workbench.tui.log import LogLines
from workbench.tui.tensor_table import ParameterTable
from workbench.views import metrics
from workbench.views.runs import happenings
from workbench.views.text import inline

SIDE_CHARTS = 3
VITALS = (
    "reward", "eval_reward", "kl", "loss", "eval_loss", "accuracy", "eval_accuracy",
    "grad_norm", "lr", "speed", "loss_scale",
)  # fmt: skip
CHART_SIZE = (38, 9)


class Vitals(Canvas):
    """The newest values, or those at the cursor."""

    def draw(self, width: int, height: int) -> Iterator[Line]:
        watched, palette, run = self.watched, self.palette, self.watched.run
        hidden = ("loss", "eval_loss") if metrics.learns_from_rewards(run) else ()
        names = [watched.metric, f"eval_{watched.metric}", *(name for name in VITALS if name not in hidden)]
        names = [name for name in dict.fromkeys(names) if name in run.names]
        cells = []
        if watched.cursor is not None and len(run.steps):
            entry = watched.reader.metrics[run.index_of(watched.cursor)]
            said = " · ".join([f"{entry['step']:,}", *happenings(watched.reader, entry)])
            cells.append(("at step", said, palette.text))
        for name in names or [watched.metric]:
            value = watched.value(run, name)
            colour = palette.of_value(value, palette.of_metric(name))
            cells.append((metrics.label(name), metrics.written(name, value), colour))
        sizes = [max(len(heading), len(value), 8) + 2 for heading, value, _ in cells]
        while sum(sizes) - 2 > width and len(sizes) > 1:
            sizes.pop()
        spare = min((width + 2 - sum(sizes)) // len(sizes), 10)
        shown = [(*cell, size + spare) for cell, size in zip(cells, sizes, strict=False)]
        yield Text().join(inline(name.ljust(size), palette.muted) for name, _, _, size in shown)[:width]
        yield Text().join(inline(text.ljust(size), f"bold {look}") for _, text, look, size in shown)[:width]


class OverviewPane(Charting):
    def compose(self) -> ComposeResult:
        watched = self.watched
        yield RunComparison(watched) if len(watched.runs) > 1 else Vitals(watched)
        yield Alerts(watched)
        with Horizontal(id="charts"):
            yield Chart(watched, has_legend=True, id="lead")
            yield Vertical(*(Chart(watched) for _ in range(SIDE_CHARTS)), id="side")
        glances = ParameterTable(watched), LogLines(watched)
        for glance in glances:
            glance.can_focus = False
        yield Horizontal(*glances, id="glances")

    def on_mount(self) -> None:
        self.show()

    def show(self) -> None:
        others = [name for name in self.watched.metrics if name != self.watched.metric]
        self.set_class(not others, "-lone")
        for index, chart in enumerate(self.query("#side Chart").results(Chart)):
            chart.metric, chart.display = others[index] if index < len(others) else "", index < len(others)
        super().show()


class AllCurves(Charting):
    def compose(self) -> ComposeResult:
        yield Grid()

    def on_resize(self) -> None:
        self.show()

    def show(self) -> None:
        """As many charts as fit, on the page that has the chosen metric."""
        names, grid = self.watched.metrics, self.query_one(Grid)
        most_columns, most_rows = (
            min(max(room // size, 1), 4) for room, size in zip(self.size, CHART_SIZE, strict=True)
        )
        count = most_columns * most_rows
        start = names.index(self.watched.metric) // count * count
        page = names[start : start + count]
        columns = min(most_columns, max(math.ceil(len(page) / most_rows), round(len(page) ** 0.5)))
        grid.styles.grid_size_columns = columns
        charts = [*self.query(Chart)]
        added = [Chart(self.watched) for _ in page[len(charts) :]]
        for index, chart in enumerate(charts + added):
            chart.metric, chart.display = page[index] if index < len(page) else "", index < len(page)
            chart.styles.column_span = 1 + (-len(page) % columns if index == 0 else 0)
            chart.set_class(chart.metric == self.watched.metric, "-chosen")
            chart.note = (
                f"{start + len(page)} of {len(names)} · ↓ more"
                if index == len(page) - 1 and len(names) > count
                else ""
            )
        super().show()
        grid.mount_all(added)
