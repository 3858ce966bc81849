"""What the views of a screen share: the runs, how their curves are framed, and the cursor."""

from dataclasses import dataclass, field

from workbench.runs.curves import Curves
from workbench.runs.reader import RunReader
from workbench.runs.tensor_history import TensorHistory, Tensors
from workbench.views import metrics
from workbench.views.charts import Framing


@dataclass
class Watched:
    runs: list[Curves]
    """All are overlaid. The first stays first, so that each keeps its colour."""
    index: int = 0
    framing: Framing = field(default_factory=Framing)
    cursor: int | None = None
    """A step of the run that is shown."""
    chosen_metric: str = ""
    _histories: dict[Curves, TensorHistory] = field(default_factory=dict)

    @property
    def run(self) -> Curves:
        return self.runs[self.index]

    @property
    def reader(self) -> RunReader:
        return self.run.reader

    @property
    def metrics(self) -> list[str]:
        return metrics.charted(*self.runs)

    @property
    def metric(self) -> str:
        return self.chosen_metric if self.chosen_metric in self.metrics else self.metrics[0]

    @property
    def cursor_x(self) -> float | None:
        if self.cursor is None or not len(self.run.steps):
            return None
        return float(self.run.axis(self.framing.axis)[self.run.index_of(self.cursor)])

    def value(self, run: Curves, name: str) -> float | None:
        """At the cursor, or else the newest."""
        if (x := self.cursor_x) is None:
            return run.last(name)
        indices, values = run.column(name)
        axis = run.axis(self.framing.axis)
        if not len(values) or x > axis[-1]:
            return None
        entry = run.index_of(self.cursor or 0) if run is self.run else axis.searchsorted(x)
        at = indices.searchsorted(entry, "right") - 1
        # An evaluation holds until the next one. Any other value is its own step's alone.
        return float(values[at]) if at >= 0 and (indices[at] == entry or name.startswith("eval_")) else None

    @property
    def tensors(self) -> Tensors:
        return self._histories.setdefault(self.run, TensorHistory(self.reader)).read()
