"""Decides at which steps the parameters' statistics are measured, and records them."""

from functools import partial

from workbench.nn.statistics import ParameterProbe
from workbench.nn.update_watch import UpdateWatch
from workbench.worker.engine import Engine, Update
from workbench.worker.run_writer import RunWriter


class Statistics:
    """Measures at the first and the last step, and `every` so many steps. Call every method on all ranks."""

    def __init__(self, engine: Engine, writer: RunWriter, every: int, steps: int) -> None:
        self.engine = engine
        self.writer = writer
        self.every = every
        self.steps = steps
        self._probe = ParameterProbe(engine.module)
        self._watch: UpdateWatch | None = None
        self._nonfinite: int | None = None
        """How many of the current weights are not finite, if that has been measured."""
        writer.parameters(self._probe.layout())

    def before_step(self, step: int) -> None:
        """Start watching the optimizer, if this step is to be measured."""
        self._nonfinite = None
        if self.every and (step % self.every == 0 or step in (1, self.steps)):
            timed = partial(self.engine.phases.interrupted_by, "statistics")
            self._watch = UpdateWatch(self.engine.optimizer, timed)

    def after_step(self, step: int, last_update: Update) -> None:
        """Record the statistics, if this step was watched."""
        watch, self._watch = self._watch, None
        if watch:
            watch.close()
            self.record(step, watch if last_update.applied else None, last_update.grad_norm)

    def record(self, step: int, watch: UpdateWatch | None = None, grad_norm: float | None = None) -> None:
        """Measure and record the weights now, unless statistics are off. A `watch` adds the step's update."""
        if self.every:
            columns = self._probe.statistics(watch, grad_norm)
            self.writer.parameters({"step": step, **columns})
            self._nonfinite = sum(columns["nonfinite"])

    def count_nonfinite(self) -> int:
        """Count the weights that are NaN or infinite now."""
        if self._nonfinite is None:
            self._nonfinite = sum(self._probe.statistics()["nonfinite"])
        return self._nonfinite
