"""Replays the step on which a run failed: as it was, then row by row, and then in the other dtypes.

The worker has left the step's examples, seed and loss scale, and the last good weights, in the run's replay/.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from workbench.config.project import Override
from workbench.data.dataset import Dataset, Example, cached_dataset
from workbench.doctor.attention import TORCH_ATTENTION_CODE
from workbench.doctor.batches import ChosenBatches, micro_batches_of, with_completions
from workbench.doctor.case import Case, project_of
from workbench.doctor.comparison import DtypeComparison
from workbench.doctor.diagnosis import Evidence, RowTrial, diagnose
from workbench.doctor.examine import Examination, Say
from workbench.doctor.report import DoctorReport, Replay
from workbench.doctor.training import TrainingSetup
from workbench.doctor.trial import Trial, run_trial
from workbench.ds.plan import Plan
from workbench.errors import WorkbenchError
from workbench.models.config import model_config
from workbench.models.packing import why_first_release_padded
from workbench.models.recorded import starting_model
from workbench.nn.failed_step import FailedStep, step_seed
from workbench.runs.layout import Run
from workbench.runs.reader import RunReader
from workbench.runs.self_check import POLICY, FastPath, RunCheck, first_release_path

CONTROL_ROWS = 8
"""How many rows from outside the step are tried for comparison."""
MAX_FAILING_ROWS = 32
"""Once this many rows have failed, the rest of the step is not run."""
DIVERGENCE_ROWS = 16
"""How many rows have their loss compared between the run's first weights and its last."""
MAX_BATCHES = 3
"""How many of the step's micro-batches are examined in every dtype."""


class _RepeatedStep:
    """Runs a failed step again in the run's own dtype, one rank's micro-batches after another."""

    def __init__(self, setup: TrainingSetup, step: FailedStep) -> None:
        self.loss = 0.0
        self.loss_scale = step.loss_scale or 1.0
        self.failed_module: str | None = None
        self.fails_unscaled = False
        self.rows: list[RowTrial] = []
        self._setup = setup
        self._step = step
        self._examples = step.examples
        self._failed = ChosenBatches()
        self._passed = ChosenBatches()

    @property
    def batches_to_examine(self) -> ChosenBatches:
        """The first micro-batches that failed or, if none did, the first that passed."""
        return self._failed if self.failed_module else self._passed

    def run(self, model: Any) -> None:
        """Run the step, and fill in the public attributes."""
        setup = self._setup
        self._examples = with_completions(setup, model, self._examples)
        model.train()
        for rank in range(setup.plan.world_size):
            torch.manual_seed(step_seed(self._step.seed, self._step.step, rank))
            for examples in micro_batches_of(setup, self._examples, setup.plan, rank):
                if sum(row.fails for row in self.rows) < MAX_FAILING_ROWS:
                    self._run_micro_batch(model, examples)
        if setup.case.dataset and self.failed_module:
            self._run_control_rows(model.eval(), setup.case.dataset)

    def _run_micro_batch(self, model: Any, examples: list[Example]) -> None:
        batch = self._setup.trial_batch(examples, self._examples)
        trial = run_trial(model, [batch], self.loss_scale)
        self.loss += trial.loss * batch.term_count * batch.loss_weight / self._setup.plan.world_size
        kept = self._failed if trial.failure else self._passed
        if len(kept.batches) < MAX_BATCHES:
            kept.add(batch, examples)
        if not trial.failure:
            headroom = self._headroom(trial)
            self.rows += [RowTrial(example, False, headroom) for example in examples]
            return
        self.failed_module = self.failed_module or trial.failure.module
        with torch.random.fork_rng():  # the next micro-batch must get the dropout that it had in the run
            may_be_the_scale = trial.failure.stage == "backward" and self.loss_scale > 1
            if not may_be_the_scale or run_trial(model, [batch]).failure:
                self.fails_unscaled = True
            for example in examples:
                self._run_alone(model, example)

    def _run_control_rows(self, model: Any, dataset: Dataset) -> None:
        """Try rows from all over the data. Without them, a step of only bad rows looks like a bad model."""
        tried = {(row.example.file, row.example.line) for row in self.rows}
        stride = max(len(dataset.train) // (2 * CONTROL_ROWS), 1)
        others = [each for each in dataset.train[::stride] if (each.file, each.line) not in tried]
        for example in with_completions(self._setup, model, others[:CONTROL_ROWS]):
            self._run_alone(model, example)

    def _run_alone(self, model: Any, example: Example) -> None:
        trial = run_trial(model, [self._setup.trial_batch([example], self._examples)])
        self.rows.append(RowTrial(example, bool(trial.failure), self._headroom(trial)))

    def _headroom(self, trial: Trial) -> float:
        return DtypeComparison(trial, trial, self._setup.plan.dtype).least_headroom


@torch.no_grad()
def _health_losses(setup: TrainingSetup, examples: Sequence[Example], model: Any) -> list[float]:
    """Compute, for each example, a loss that rises if the weights are ruined.

    For a language model it is the next-token loss on text from the data. The objective's own loss will not
    do: one that compares the policy with a reference is constant here, where the two are the same model.
    """
    losses = []
    for example in examples:
        if setup.settings.spec.head == "score":
            losses.append(setup.loss_sum([example], model).item())
            continue
        text = replace(example, rejected=None)
        if setup.settings.spec.samples:  # even a ruined model finds its own completion likely
            prompt_ids = example.input_ids[example.labels < 0]
            text = replace(example, input_ids=prompt_ids, labels=prompt_ids)
        losses.append(-setup.outputs([text], model).token_log_probs.mean().item())
    return losses


def _first_and_last_losses(
    setup: TrainingSetup, rows: Sequence[RowTrial], first_model: str
) -> list[tuple[float, float]]:
    """Compute some rows' losses in fp32, with the weights that the run started from and with its last."""
    passing_first = sorted(rows, key=lambda row: row.fails)
    measure = partial(_health_losses, setup, [row.example for row in passing_first[:DIVERGENCE_ROWS]])
    first_losses = setup.with_model("fp32", measure, first_model)
    last_losses = setup.with_model("fp32", measure)
    return list(zip(first_losses, last_losses, strict=True))


def _with_diagnosis(report: DoctorReport, run: Run, evidence: Evidence, loss: float) -> DoctorReport:
    """Replace the report's advice on dtypes by the cause of the failure."""
    cause, finding = diagnose(evidence)
    notes = [each for each in report.findings if each.level == "note" and each.code != TORCH_ATTENTION_CODE]
    rows: list[dict[str, str | int]] = []
    if cause == "rows":
        rows = [{"file": file, "line": line} for file, line in evidence.failing_rows]
    if cause:
        phrases = {"dtype": evidence.dtype, "rows": "particular rows", "weights": "its weights"}
        recommendation = f"Run {run.name} failed because of {phrases[cause]}."
    else:
        recommendation = "The failure did not happen again here."
    needs_other_dtype = cause in ("dtype", "rows") and evidence.fails_unscaled
    return replace(
        report,
        findings=[*notes, finding],
        replay=Replay(run.name, evidence.step, evidence.dtype, loss, cause, rows),
        recommended=evidence.safe_dtype if needs_other_dtype else None,
        recommendation=recommendation,
    )


def _path_of(run: Run, case: Case, block_size: int) -> FastPath:
    """Return the path on which the run took the step."""
    check = RunCheck.read(run)
    if check and POLICY in check.models:
        return check.models[POLICY].path
    config = model_config(case.project, case.model)
    return first_release_path(not why_first_release_padded(config, case.project.settings.train, block_size))


def replay(run: Run, overrides: Sequence[Override], say: Say) -> DoctorReport:
    """Replay the failed step that `run` has kept, and report its cause."""
    project, job = project_of(run, overrides)
    step = FailedStep.read(run)
    reader = RunReader(run)
    first_model = None
    with suppress(WorkbenchError):  # it may have been deleted
        first_model = starting_model(project, job)
    is_untrained = not job.start_step and reader.skipped == len(reader.metrics)
    model = str(run.replay / "model")
    if first_model and is_untrained:
        # The kept weights are these rounded to the run's dtype, and the rounding may be what broke them.
        model = first_model
    case = Case(
        project=project,
        name=f"run:{run.name}, as it was at step {step.step}",
        model=model,
        dataset=cached_dataset(project, job.data),
        data_name="the rows of that step",
        step_count=job.steps,
    )
    setup = TrainingSetup(case, Plan(**job.plan), _path_of(run, case, job.data["block_size"]))
    dtype = setup.plan.dtype

    say(f"Repeating step {step.step} in {dtype}")
    repeated = _RepeatedStep(setup, step)
    setup.with_model(dtype, repeated.run)
    examination = Examination(setup, lambda _: repeated.batches_to_examine)
    examination.run(say)
    losses = []
    if first_model and not is_untrained:
        say("Comparing with the weights that the run started from")
        losses = _first_and_last_losses(setup, repeated.rows, first_model)

    evidence = Evidence(
        step=step.step,
        dtype=dtype,
        loss_scale=repeated.loss_scale,
        failed_module=repeated.failed_module,
        fails_unscaled=repeated.fails_unscaled,
        is_policy_only=project.settings.spec.samples,
        rows=repeated.rows,
        losses=losses,
        verdicts=examination.verdicts,
    )
    return _with_diagnosis(examination.report(project_dtype=None), run, evidence, repeated.loss)
