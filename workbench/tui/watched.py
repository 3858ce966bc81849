"""The state that all the widgets of a screen share: the runs, the chart options and the cursor."""

import math
from dataclasses import dataclass, field

from workbench.runs.curves import Curves
from workbench.runs.reader import RunReader
from workbench.runs.tensor_history import TensorHistory, TensorSeries
from workbench.views import evaluations
from workbench.views.charts import ChartOptions


@dataclass
class WatchedRuns:
    """The runs on a screen. Charts overlay them all, and everything else shows the one in front."""

    runs: list[Curves]
    """Their order does not change, since it gives each its colour."""
    front_index: int = 0
    sweep: str | None = None
    """The sweep that was opened, if any. Its new trials are added to `runs`."""
    chart_options: ChartOptions = field(default_factory=ChartOptions)
    cursor: int | None = None
    """The step of the front run that the user has picked. With None, the newest values are shown."""
    chosen_metric: str = ""
    """The metric that the user has picked, if any."""
    evaluated_step: float = math.inf
    """The evals view shows the last evaluation up to this step. At infinity, it follows the run."""
    _histories: dict[Curves, TensorHistory] = field(default_factory=dict)

    @property
    def run(self) -> Curves:
        """The run in front."""
        return self.runs[self.front_index]

    @property
    def reader(self) -> RunReader:
        """The reader of the run in front."""
        return self.run.reader

    @property
    def is_overlay(self) -> bool:
        """Whether there are several runs, so that colours stand for runs and not for metrics."""
        return len(self.runs) > 1

    @property
    def metrics(self) -> list[str]:
        """The metrics that have a chart, the lead metric first."""
        return evaluations.charted(*self.runs)

    @property
    def metric(self) -> str:
        """The metric of the main chart: the chosen one, or else the lead metric."""
        return self.chosen_metric if self.chosen_metric in self.metrics else self.metrics[0]

    @property
    def window(self) -> tuple[float, float]:
        """The range of the x-axis that the charts have in view."""
        return self.chart_options.window(self.runs)

    @property
    def cursor_x(self) -> float | None:
        """The cursor's position on the x-axis, or None if there is no cursor."""
        if self.cursor is None or not len(self.run.steps):
            return None
        return float(self.run.axis(self.chart_options.axis)[self.run.index_of(self.cursor)])

    def value(self, run: Curves, metric: str) -> float | None:
        """Return a run's value of a metric at the cursor, or with no cursor its newest."""
        x = self.cursor_x
        baseline = evaluations.baseline(run, metric)
        if x is None or self.cursor is None:
            return run.last(metric) if metric in run.names else baseline
        indices, values = run.column(metric)
        axis = run.axis(self.chart_options.axis)
        if not len(axis) or x > axis[-1]:
            return None
        # Another run is read at the same x, which is another step if the axis counts tokens or time.
        entry = run.index_of(self.cursor) if run is self.run else axis.searchsorted(x)
        latest = indices.searchsorted(entry, "right") - 1
        # An evaluation holds until the next one. Any other value belongs to its own step alone.
        if latest >= 0 and (indices[latest] == entry or evaluations.is_evaluation(metric)):
            return float(values[latest])
        return baseline

    @property
    def tensors(self) -> TensorSeries:
        """The parameter statistics of the run in front, brought up to date."""
        return self._histories.setdefault(self.run, TensorHistory(self.reader)).read()
