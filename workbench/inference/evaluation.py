"""Measures a model for `wb eval`, with the code that training uses: its loss or accuracy, and its scores."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from workbench.data.dataset import Example
from workbench.data.teacher import check_teacher
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.inference import loading
from workbench.inference.examples import EvaluationSet
from workbench.inference.replica import Generation, Replica
from workbench.inference.replicas import Method, Replicas
from workbench.inference.stored_model import StoredModel
from workbench.inference.task import Task
from workbench.models.adapters import base_of
from workbench.models.kinds import class_index
from workbench.models.locate import locate_model
from workbench.models.recorded import recorded_hub_model, starting_model
from workbench.nn.losses import Outputs, RewardLoss, RewardModelLoss, loss_for, margins_of
from workbench.nn.predictions import scored_rows
from workbench.objectives import REFERENCE, TEACHER
from workbench.scoring.classes import class_report
from workbench.scoring.rows import ScoredRow, mean_scores
from workbench.scoring.scorers import Scorers

WINDOW = 256
"""How many examples at a time are sorted by length into micro-batches."""
PROMPT_WINDOW = 1024
"""How many prompts at a time are sorted by length into batches, unless --batch-size is larger."""
ACCURACY = "accuracy"
"""The score of a preference pair: 1 if its chosen side has the higher reward."""
BY_LOG_PROBABILITY = "log_probability"

Advance = Callable[[str, int, int], None]
"""Shows what is being done, how many examples are done, and how many there are."""


@dataclass(frozen=True)
class Measurement:
    """What `wb eval` found for one model."""

    summary: dict[str, Any]
    """Its JSON."""
    rows: list[ScoredRow]
    """One for each example, in order."""
    is_finite: bool
    """Whether all the model's outputs were."""


def not_finite(source: StoredModel) -> Finding:
    """Make the error for a model whose outputs hold NaN or infinity."""
    fix = "Try --dtype fp32. `wb doctor` finds the layer that overflows."
    return Finding(
        "error", source.name, f"its outputs are not finite in {loading.plan_for(source).dtype}", fix
    )


def generation_for(source: StoredModel, data: EvaluationSet, task: Task) -> Generation:
    """Say how the model completes these rows. It stops at their stop tokens, and at those that it learnt."""
    learnt = source.dataset.stop_token_ids if source.dataset else []
    return Generation(task.max_new_tokens, task.batch_size, [*learnt, *data.stop_token_ids])


def completed_rows(
    source: StoredModel, replicas: Replicas, examples: Sequence[Example], task: Task
) -> Iterator[tuple[dict[int, ScoredRow], bool]]:
    """Complete and score the examples. Yield each batch's rows by index, and whether it was all finite."""
    for batch in replicas.map(Replica.complete, examples, max(PROMPT_WINDOW, task.batch_size or 0)):
        rows = dict(zip(batch, scored_rows(batch.values(), task.scorers, source.name), strict=True))
        yield rows, all(prediction.is_finite for _, prediction in batch.values())


def _preference_loss(source: StoredModel) -> RewardLoss | None:
    loss = loss_for(source.project.settings) if source.job else None
    return loss if isinstance(loss, RewardLoss) else None


def _teacher_of(source: StoredModel) -> StoredModel | None:
    """Return the teacher that a run learnt from, or that `--set` names. One that is gone gives a warning."""
    project, job = source.project, source.job
    if not job or TEACHER not in project.settings.roles:
        return None
    key = project.settings.spec.key(str(TEACHER.setting))
    section, _, setting = key.partition(".")
    model = job.model_of(TEACHER) or ""
    try:
        if job.settings[section][setting] != project.value(key) or not os.path.isdir(model):
            model = recorded_hub_model(job, project, key) or locate_model(project, key)
        check_teacher(project, key, model, source.model)
    except WorkbenchError as error:
        source.findings.append(Finding("warning", key, f"not compared with: {error.message}", error.fix))
        return None
    return StoredModel("its teacher", project, model)


def judge_of(source: StoredModel) -> str:
    """Name the reward by which the model's preference between two completions is read: its `judged_by`."""
    if source.is_classifier:
        return RewardModelLoss.judged_by
    loss = _preference_loss(source)
    return loss.judged_by if loss else BY_LOG_PROBABILITY


def _accuracy(rewards: torch.Tensor) -> float:
    """The share of pairs whose chosen side has the higher reward. NaN if any reward is not finite."""
    if not rewards.isfinite().all():
        return torch.nan
    return float((margins_of(rewards) > 0).double().mean())


class _Evaluator:
    """Fills in one model's summary and rows."""

    def __init__(self, source: StoredModel, data: EvaluationSet, task: Task, advance: Advance) -> None:
        self.source = source
        self.data = data
        self.task = task
        self.advance = advance
        self.summary: dict[str, Any] = {}
        self.examples = data.examples
        """What the models read. Any after those of the rows are labelled bad."""
        self.rows = [ScoredRow(model=source.name, file=each.file, line=each.line) for each in data.examples]
        self.is_finite = True

    def _read(self, name: str, replicas: Replicas, method: Method, *arguments: Any) -> torch.Tensor:
        """Return what `method` gives for each sequence, in order. A pair's chosen side comes first."""
        count = len(self.examples)
        by_index: dict[int, list] = {}
        self.advance(f"Evaluating {name}", 0, count)
        for batch in replicas.map(method, self.examples, WINDOW, *arguments):
            by_index |= batch
            self.advance(f"Evaluating {name}", len(by_index), count)
        values = [value for index in range(count) for value in by_index[index]]
        return torch.tensor(values, dtype=torch.float64)

    def _run(self, method: Method | None, *arguments: Any) -> torch.Tensor:
        """Load the model once, to complete the prompts if the task asks for that, and then to `_read`."""
        generation = generation_for(self.source, self.data, self.task) if self.task.generates else None
        self.advance(f"Loading {self.source.name}", 0, 0)
        with Replicas(self.source, self.examples, generation) as replicas:
            if generation:
                self._complete(replicas)
            return self._read(self.source.name, replicas, method, *arguments) if method else torch.empty(0)

    def _complete(self, replicas: Replicas) -> None:
        action, done = f"Generating with {self.source.name}", 0
        self.advance(action, done, len(self.rows))
        for rows, is_finite in completed_rows(self.source, replicas, self.data.examples, self.task):
            for index, row in rows.items():
                self.rows[index] = row
            self.is_finite &= is_finite
            done += len(rows)
            self.advance(action, done, len(self.rows))
        metrics = (
            mean_scores(self.rows) if self.is_finite else dict.fromkeys(self.task.scorers.names, torch.nan)
        )
        cut = sum(row.cut for row in self.rows)
        self.summary |= {"metrics": metrics, "cut": cut, "max_new_tokens": self.task.max_new_tokens}
        if report := class_report(self.rows):
            self.summary |= report.to_json()

    def _own_outputs(self) -> Outputs:
        """Read each sequence with the models that the run's loss needs for its reward."""
        source = self.source
        assert source.job
        start = None
        if REFERENCE in source.project.settings.roles:
            start = starting_model(source.project, source.job)  # first, so a missing one is reported at once
        log_probs, counts = self._run(Replica.log_probs).unbind(1)
        outputs = Outputs(log_probs=log_probs, label_counts=counts.long().tolist())
        if start:
            source.warn_if_replaced(start, "adapter")
            if not source.project.settings.lora.rank:  # an adapter's base was checked when the run was opened
                source.warn_if_replaced(base_of(start), "weights")
            reference = StoredModel("its reference", source.project, start)
            with Replicas(reference, self.examples) as replicas:
                reference_log_probs = self._read(reference.name, replicas, Replica.log_probs)[:, 0]
            source.findings.extend(reference.findings)
            outputs = replace(outputs, reference_log_probs=reference_log_probs)
        return outputs

    def measure_pairs(self, judged_by: str) -> None:
        source = self.source
        loss = _preference_loss(source)
        if source.is_classifier:
            fix = "Name the preferred one."
            preferred = class_index(source.project, source.model, self.task.label, "--label", fix)
            rewards = self._run(Replica.scores, preferred)
        elif loss and judged_by == loss.judged_by:
            rewards = loss.rewards(self._own_outputs())
        else:
            rewards, counts = self._run(Replica.log_probs).unbind(1)
            self.summary["accuracy_per_token"] = _accuracy(rewards / counts)
        margins = margins_of(rewards)
        self.is_finite &= bool(margins.mean().isfinite())
        self.summary |= {
            ACCURACY: _accuracy(rewards),
            "pairs": len(margins),
            "ties": int((margins == 0).sum()),
            "margin": float(margins.mean()),
            "judged_by": judged_by,
        }
        self.rows = [
            replace(row, scores=row.scores | {ACCURACY: float(margin > 0)})
            for row, margin in zip(self.rows, margins.tolist(), strict=True)
        ]

    def measure_feedback(self, loss: RewardLoss) -> None:
        """Measure the good completions as any others, and how the run's reward tells them from the bad."""
        self.examples = [*self.data.examples, *self.data.labelled_bad]
        outputs, count = self._own_outputs(), len(self.rows)
        self._add_loss(outputs.log_probs[:count], outputs.log_probs.new_tensor(outputs.label_counts[:count]))
        rewards = loss.rewards(outputs)
        self.is_finite &= bool(rewards.isfinite().all())
        good, bad = rewards[:count], rewards[count:]
        beaten = torch.searchsorted(bad.sort().values, good).sum() if self.is_finite else torch.nan
        self.summary |= {
            "good_reward": float(good.mean()),
            "bad_reward": float(bad.mean()),
            "ranked_right": float(beaten) / (len(good) * len(bad)),
        }

    def measure_loss(self) -> None:
        if teacher := _teacher_of(self.source):
            log_probs, counts, divergences = self._run(Replica.beside_teacher, teacher).unbind(1)
            self._add_loss(log_probs, counts)
            self.summary["teacher_kl"] = float(divergences.sum() / counts.sum())
        else:
            self._add_loss(*self._run(Replica.log_probs).unbind(1))

    def _add_loss(self, log_probs: torch.Tensor, counts: torch.Tensor) -> None:
        cross_entropy = -log_probs.sum() / counts.sum()
        self.is_finite &= bool(cross_entropy.isfinite())
        self.summary |= {
            "loss": float(cross_entropy),
            "perplexity": float(cross_entropy.exp()),
            "tokens": int(counts.sum()),
            "examples": len(log_probs),
        }
        self.rows = [
            replace(row, loss=loss, tokens=int(count))
            for row, loss, count in zip(
                self.rows, (-log_probs / counts).tolist(), counts.tolist(), strict=True
            )
        ]

    def disagreements(self) -> torch.Tensor:
        """See the function of this name."""
        source, loss = self.source, _preference_loss(self.source)
        if source.is_classifier:
            return -margins_of(self._run(Replica.scores, 0))
        if loss is None:
            log_probs, counts = self._run(Replica.log_probs).unbind(1)
            return -log_probs / counts
        rewards = loss.rewards(self._own_outputs())
        if len(rewards) > len(self.examples):
            return -margins_of(rewards)
        return torch.where(torch.tensor([bool(each.is_good) for each in self.examples]), -rewards, rewards)

    def measure_prompts(self) -> None:
        self._run(None)
        self.summary["examples"] = len(self.rows)


def disagreements(source: StoredModel, data: EvaluationSet, advance: Advance) -> list[float]:
    """Say how far a run's model is from each example, by the measure that it was trained on.

    That is the mean loss of the tokens, reward(rejected) - reward(chosen) of a pair, the reward of a bad
    completion, or minus that of a good one.
    """
    task = Task(Scorers(source.project, []), generates=False, max_new_tokens=0)
    return _Evaluator(source, data, task, advance).disagreements().tolist()


def measure(
    source: StoredModel, data: EvaluationSet, task: Task, judged_by: str, advance: Advance
) -> Measurement:
    """Evaluate one model. A result that is not finite also adds an error to `source.findings`.

    Text and conversations give the next-token loss and the perplexity. Preference pairs give the accuracy,
    where `judged_by` is the model's `judge_of` or `BY_LOG_PROBABILITY`. If the task generates, the
    completions are scored too.
    """
    evaluator = _Evaluator(source, data, task, advance)
    if data.kind == "pairs":
        evaluator.measure_pairs(judged_by)
    elif data.kind == "prompts":
        evaluator.measure_prompts()
    elif data.labelled_bad and (loss := _preference_loss(source)):
        evaluator.measure_feedback(loss)
    else:
        evaluator.measure_loss()
    if not evaluator.is_finite:
        source.findings.append(not_finite(source))
    names = {"model": source.name, "data": data.name, "dtype": loading.plan_for(source).dtype}
    return Measurement(evaluator.summary | data.counts | names, evaluator.rows, evaluator.is_finite)
