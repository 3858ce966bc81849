"""The step on which a run failed, run again: as it was, row by row, and in the other dtypes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from workbench.config.project import Override
from workbench.data.dataset import Example
from workbench.doctor.batches import Batches, answered, groups
from workbench.doctor.blame import Evidence, RowTrial, blame
from workbench.doctor.case import Case, cached_dataset, project_of
from workbench.doctor.comparison import DtypeComparison
from workbench.doctor.examine import Examination, Say
from workbench.doctor.report import TORCH, DoctorReport, Replay
from workbench.doctor.training import Training
from workbench.doctor.trial import Trial, run_trial
from workbench.ds.plan import Plan
from workbench.errors import WorkbenchError
from workbench.models.recorded import starting_model
from workbench.nn.failed_step import FailedStep, step_seed
from workbench.runs.layout import Run
from workbench.runs.reader import RunReader

OTHER_ROWS, MOST_FAILING_ROWS, ROWS_WEIGHED, MOST_BATCHES = 8, 32, 16, 3


class _Repeat:
    """In the run's own dtype."""

    def __init__(self, training: Training, step: FailedStep) -> None:
        self.training, self.step, self.examples = training, step, step.examples
        self.failed, self.passed = Batches(), Batches()
        self.module: str | None = None
        self.fails_unscaled, self.loss = False, 0.0
        self.rows: list[RowTrial] = []

    def run(self, model: Any) -> None:
        training, dataset = self.training, self.training.case.dataset
        self.examples = answered(training, model, self.examples)
        model.train()
        for rank in range(training.plan.world_size):
            torch.manual_seed(step_seed(self.step.seed, self.step.step, rank))
            for group in groups(training, self.examples, training.plan, rank):
                if sum(row.fails for row in self.rows) < MOST_FAILING_ROWS:
                    self._pass(model, group)
        # With no others to compare, a step of nothing but bad rows would look like a bad model.
        if dataset and self.module:
            tried = {(row.example.file, row.example.line) for row in self.rows}
            spread = dataset.train[:: max(len(dataset.train) // (2 * OTHER_ROWS), 1)]
            others = [example for example in spread if (example.file, example.line) not in tried]
            for example in answered(training, model.eval(), others[:OTHER_ROWS]):
                self._alone(model, example)

    def _pass(self, model: Any, group: list[Example]) -> None:
        batch, scale = self.training.as_pass(group, self.examples), self.step.loss_scale or 1.0
        trial = run_trial(model, [batch], scale)
        self.loss += trial.loss * batch.terms * batch.factor / self.training.plan.world_size
        if len((kept := self.failed if trial.fault else self.passed).passes) < MOST_BATCHES:
            kept.add(batch, group)
        if not trial.fault:
            headroom = self._headroom(trial)
            self.rows += [RowTrial(example, False, headroom) for example in group]
            return
        self.module = self.module or trial.fault.module
        with torch.random.fork_rng():  # the next pass must draw the dropout that it drew in the run
            is_scaled_too_far = trial.fault.stage == "backward" and scale > 1
            self.fails_unscaled |= not is_scaled_too_far or bool(run_trial(model, [batch]).fault)
            for example in group:
                self._alone(model, example)

    def _alone(self, model: Any, example: Example) -> None:
        trial = run_trial(model, [self.training.as_pass([example], self.examples)])
        self.rows.append(RowTrial(example, bool(trial.fault), self._headroom(trial)))

    def _headroom(self, trial: Trial) -> float:
        return DtypeComparison(trial, trial, self.training.plan.dtype).least_headroom


@torch.no_grad()
def _losses(training: Training, rows: Sequence[RowTrial], model: Any) -> list[float]:
    """Measures of health, which DPO's own loss is not, and nor is a model's surprise at its own answers."""
    found = []
    for example in (row.example for row in rows):
        if training.settings.spec.head == "score":
            found.append(training.loss_sum([example], model).item())
            continue
        text = replace(example, rejected=None)
        if training.settings.rollouts:
            ids = example.input_ids[example.labels < 0]
            text = replace(example, input_ids=ids, labels=ids)
        found.append(-training.outputs([text], model).token_log_probs.mean().item())
    return found


def replay(run: Run, overrides: Sequence[Override], say: Say) -> DoctorReport:
    project, job = project_of(run, overrides)
    step, reader = FailedStep.read(run), RunReader(run)
    start = None
    with suppress(WorkbenchError):  # it is gone
        start = starting_model(project, job)
    # The kept weights are rounded to the run's dtype, which may itself be what broke them.
    is_untrained = start and not job.start_step and reader.skipped == len(reader.metrics)
    weights = start if start and is_untrained else str(run.replay / "model")
    name, source = f"run:{run.name}, as it was at step {step.step}", "the rows of that step"
    case = Case(project, name, weights, cached_dataset(project, job), source, job.steps)
    training = Training(case, Plan(**job.plan))
    dtype = training.plan.dtype

    say(f"Repeating step {step.step} in {dtype}")
    repeat = _Repeat(training, step)
    training.with_model(dtype, repeat.run)
    examination = Examination(training, lambda _: repeat.failed if repeat.module else repeat.passed)
    examination.run(say)
    losses = []
    if start and not is_untrained:
        say("Comparing with the weights that the run started from")
        weighed = sorted(repeat.rows, key=lambda row: row.fails)[:ROWS_WEIGHED]
        then, now = (
            training.with_model("fp32", partial(_losses, training, weighed), at) for at in (start, weights)
        )
        losses = list(zip(then, now, strict=True))

    evidence = Evidence(
        step=step.step,
        dtype=dtype,
        scale=step.loss_scale or 1.0,
        module=repeat.module,
        fails_unscaled=repeat.fails_unscaled,
        is_partial=bool(project.settings.rollouts),
        rows=repeat.rows,
        losses=losses,
        verdicts=examination.verdicts,
    )
    cause, finding = blame(evidence)
    rows = evidence.failing if cause == "rows" else []
    report = examination.report(used=None)
    report.findings = [
        *(note for note in report.findings if note.level == "note" and note.where != TORCH),
        finding,
    ]
    report.replay = Replay(
        run.name, step.step, dtype, repeat.loss, cause, [{"file": file, "line": line} for file, line in rows]
    )
    blamed = {"dtype": dtype, "rows": "particular rows", "weights": "its weights"}
    report.recommendation = (
        f"Run {run.name} failed because of {blamed[cause]}."
        if cause
        else "The failure did not happen again here."
    )
    report.recommended = (
        evidence.other_dtype if cause in ("dtype", "rows") and repeat.fails_unscaled else None
    )
    return report
