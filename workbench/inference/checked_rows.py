"""Chooses the held-out rows on which an export is checked, and scores what a model makes of them."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from workbench.data.dataset import Example
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.inference.evaluation import ACCURACY, WINDOW
from workbench.inference.examples import EvaluationSet, held_out
from workbench.inference.export_record import ExportRecord
from workbench.inference.loading import explaining
from workbench.inference.replica import Generation, Replica
from workbench.inference.replicas import Method, Replicas
from workbench.inference.stopping import predictor_for
from workbench.inference.stored_model import StoredModel
from workbench.inference.survival import MARGIN
from workbench.inference.task import check_references, scorers_for
from workbench.models.kinds import class_index
from workbench.nn.batches import count_labels, sequences_of
from workbench.nn.predictions import Prediction, completed, scored_rows
from workbench.nn.tool_use import tool_use_of
from workbench.scoring.checks import check_scorers
from workbench.scoring.rows import ScoredRow
from workbench.scoring.scorers import RuleRewards, Scorers

MAX_ROWS = 64
MAX_LOSS_TOKENS = 8192
"""No row is added once the rows have so many tokens in their loss masks. Each costs llama.cpp a request."""
MIN_ROWS = 4
"""So many are taken however long they are, since fewer cannot tell a gain from noise."""
REWARD = "reward"

Say = Callable[[str], None]


@dataclass(frozen=True)
class Readings:
    """What a model makes of each checked example, in order."""

    totals: Sequence[Sequence[float]]
    """For each of an example's sequences, the log-probability of its loss mask, or a reward model's score.
    Empty if the examples are prompts."""
    predictions: Sequence[Prediction]
    """Empty unless completions are scored."""


def _choose(examples: Sequence[Example], context_length: int | None) -> list[int]:
    """Draw the examples that fit the context, up to the limits. The draw is always the same."""
    order = list(range(len(examples)))
    random.Random(0).shuffle(order)
    chosen: list[int] = []
    tokens = 0
    for index in order:
        sequences = sequences_of(examples[index])
        if context_length and any(len(sequence.input_ids) > context_length for sequence in sequences):
            continue
        chosen.append(index)
        tokens += count_labels(sequences)
        if len(chosen) == MAX_ROWS or (len(chosen) >= MIN_ROWS and tokens >= MAX_LOSS_TOKENS):
            break
    return sorted(chosen)


def _scorers(source: StoredModel, data: EvaluationSet) -> Scorers:
    """Return the run's metrics, or none if they do not suit the rows or can no longer be run."""
    if not source.is_classifier and data.kind != "text":
        try:
            scorers = scorers_for(source, [])
            check_references(scorers, data)
            return scorers
        except WorkbenchError as error:
            source.findings.append(Finding("warning", "eval.metrics", f"not scored: {error}", error.fix))
    return Scorers(source.project, [])


class CheckedRows:
    """Some of a run's held-out examples, with the run's way of scoring them."""

    def __init__(self, record: ExportRecord, data: EvaluationSet, context_length: int | None) -> None:
        source, settings = record.source, record.source.project.settings
        self.record = record
        self.data = data
        self.indices = _choose(data.examples, context_length)
        """Their places among all the held-out examples."""
        self.examples = [data.examples[index] for index in self.indices]
        self.max_new_tokens = settings.eval.max_new_tokens
        self.predictor = None if source.is_classifier else predictor_for(record)
        self.cases = [self.predictor.case(each) for each in self.examples] if self.predictor else []
        self._scorers = _scorers(source, data)
        self._rewards = None
        if not self._scorers.names and settings.rollouts and settings.rollouts.rewards:
            check_scorers(source.project, settings.rollouts.rewards, "its rewards")
            timeout = settings.rollouts.reward_timeout
            self._rewards = RuleRewards(source.project, settings.rollouts.rewards, False, timeout)
            self.max_new_tokens = settings.rollouts.max_new_tokens
        self.generates = bool(self._scorers.names or self._rewards)
        """Whether the prompts are completed and scored."""
        if self.predictor and self.generates:
            self.predictor.tools = tool_use_of(source.project, record.prompt_format.tokenizer)
        self.has_completions = data.kind != "prompts"
        """Whether the rows have completions of their own, whose log-probability is measured."""

    @property
    def needs_ids(self) -> bool:
        """Whether a scorer reads a completion's tokens, which no run records."""
        return any("completion_ids" in each.parameters for each in self._scorers.functions.values())

    def _with_scores(self, predictions: Sequence[Prediction]) -> list[ScoredRow]:
        pairs = list(zip(self.cases, predictions, strict=True))
        rows = scored_rows(pairs, self._scorers)
        if not self._rewards:
            return rows
        totals = self._rewards.score([completed(*pair) for pair in pairs]).totals
        return [
            row if total is None else replace(row, scores={REWARD: total})
            for row, total in zip(rows, totals, strict=True)
        ]

    def scored(self, readings: Readings) -> list[ScoredRow]:
        """Turn a model's readings into rows with a loss and scores."""
        rows = []
        with_scores = self._with_scores(readings.predictions) if self.generates else []
        for index, example in enumerate(self.examples):
            row = ScoredRow(file=example.file, line=example.line)
            if self.generates:
                row = with_scores[index]
            if example.rejected:
                chosen, rejected = readings.totals[index]
                row = replace(
                    row, scores={MARGIN: chosen - rejected, ACCURACY: float(chosen > rejected)} | row.scores
                )
            elif self.has_completions:
                tokens = count_labels([example])
                row = replace(row, loss=-readings.totals[index][0] / tokens, tokens=tokens)
            rows.append(row)
        return rows

    def read(self, model: StoredModel, dtype: str) -> list[ScoredRow]:
        """Run a model in `dtype` as `wb eval` does, and free it again."""
        project = model.project.changed({"dtype": dtype, "launch.nproc": 1})
        model = replace(model, project=project, findings=[])
        generation = None
        if self.predictor and self.generates:
            generation = Generation(self.max_new_tokens, None, list(self.predictor.stop_token_ids))
        totals, predictions = [], []
        with Replicas(model, self.examples, generation) as replicas:
            if generation:
                predictions = [prediction for _, prediction in self._in_order(replicas, Replica.complete)]
            if model.is_classifier:
                preferred = class_index(project, model.model, None, model.name, "")
                totals = self._in_order(replicas, Replica.scores, preferred)
            elif self.has_completions:
                sums_and_counts = self._in_order(replicas, Replica.log_probs)
                totals = [[total for total, _ in sequences] for sequences in sums_and_counts]
        return self.scored(Readings(totals, predictions))

    def _in_order(self, replicas: Replicas, method: Method, *arguments: object) -> list:
        by_index: dict[int, object] = {}
        for batch in replicas.map(method, self.examples, WINDOW, *arguments):
            by_index |= batch
        return [by_index[index] for index in range(len(self.examples))]


def not_measured(source: StoredModel, cause: object, fix: str = "") -> Finding:
    """Make the note that says why the export's result has no `survival`."""
    return Finding(
        "note", source.name, f"how much of its gain the export keeps is not measured: {cause}", fix
    )


def checked_rows(record: ExportRecord, context_length: int | None) -> CheckedRows | None:
    """Return the rows to check an export on. If a run has none, a note in its findings says why."""
    source = record.source
    if not source.job:
        return None
    try:
        reading = replace(source, findings=[])  # training has shown the data's own warnings
        with explaining("read the held-out rows", source.name):
            data = held_out(reading, False, lambda name, done: None)
            if any(finding.code == "other_data" for finding in reading.findings):
                raise WorkbenchError(
                    "the data has changed since training, and its tokens are no longer cached"
                )
            rows = CheckedRows(record, data, context_length)
    except WorkbenchError as error:
        source.findings.append(not_measured(source, error.message))
        return None
    if not rows.examples:
        source.findings.append(not_measured(source, "no held-out row fits the export's context"))
    elif not rows.has_completions and not rows.generates:
        fix = "Name a score for them, as with --set eval.metrics=[exact]."
        source.findings.append(not_measured(source, "the held-out rows are only prompts", fix))
    else:
        return rows
    return None
