"""When a run's parameter statistics are taken. Every method is called on all ranks."""

from functools import partial

from workbench.nn.statistics import ParameterProbe
from workbench.nn.update_watch import UpdateWatch
from workbench.worker.engine import Engine, Update
from workbench.worker.recorder import RunWriter


class Statistics:
    def __init__(self, engine: Engine, recorder: RunWriter, every: int, steps: int) -> None:
        self.engine, self.recorder, self.every, self.steps = engine, recorder, every, steps
        self._probe = ParameterProbe(engine.module)
        self._watch: UpdateWatch | None = None
        self._nonfinite: int | None = None
        recorder.parameters(self._probe.layout())

    def before_step(self, step: int) -> None:
        self._nonfinite = None
        if self.every and (step % self.every == 0 or step in (1, self.steps)):
            self._watch = UpdateWatch(self.engine.optimizer, partial(self.engine.phases.aside, "statistics"))

    def after_step(self, step: int, last: Update) -> None:
        watch, self._watch = self._watch, None
        if watch:
            watch.close()
            self.record(step, watch if last.applied else None, last.grad_norm)

    def record(self, step: int, watch: UpdateWatch | None = None, grad_norm: float | None = None) -> None:
        if self.every:
            columns = self._probe.statistics(watch, grad_norm)
            self.recorder.parameters({"step": step, **columns})
            self._nonfinite = sum(columns["nonfinite"])

    def nonfinite(self) -> int:
        """How many weights are not finite now."""
        if self._nonfinite is None:
            self._nonfinite = sum(self._probe.statistics()["nonfinite"])
        return self._nonfinite
