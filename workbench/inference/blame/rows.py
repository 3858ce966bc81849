"""The rows that a run has trained on, and their ranking by a score of each example."""

import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from workbench.data.dataset import Dataset, Example
from workbench.data.encoding import Progress
from workbench.data.prepare import examine
from workbench.errors import WorkbenchError
from workbench.inference.stored_model import StoredModel
from workbench.objectives import REFERENCE, ObjectiveSpec
from workbench.runs import step_files
from workbench.runs.reader import RunReader


@dataclass(frozen=True)
class BlamedRow:
    """A row of a training file, with its score."""

    file: str
    line: int
    score: float
    indices: list[int]
    """Its examples in `Dataset.train`. A conversation whose turns are split has several."""


def _dataset_of(source: StoredModel, progress: Progress) -> Dataset:
    """Open the run's tokens, or make them again if the cache has been cleared."""
    assert source.job
    if source.dataset:
        return source.dataset
    dataset = examine(source.project, source.model, progress)
    if dataset.manifest["fingerprint"] != source.job.data["fingerprint"]:
        message = "its cached tokens are gone, and its data has changed since it was trained"
        raise WorkbenchError(message, where=source.name, fix="Put back the files that it was trained on.")
    return dataset


def _step_of(source: StoredModel, reader: RunReader) -> int:
    """Return the step whose weights `source` has."""
    folder = (source.checkpoint or source.project.path(source.model)).resolve()
    stored = [*reader.run.checkpoints().items(), *reader.run.kept_weights().items()]
    return next((step for step, path in stored if path.resolve() == folder), reader.step)


def _learns_rows_text(spec: ObjectiveSpec) -> bool:
    return not spec.samples and all(role is REFERENCE for role in spec.roles)


def can_blame_row(source: StoredModel, file: str, line: int) -> bool:
    """Whether `wb blame --row` would take this row of this model."""
    if not (source.spec and _learns_rows_text(source.spec) and source.dataset):
        return False
    return _held_out_at(source.dataset, f"{file}:{line}") is not None


def _held_out_at(dataset: Dataset, place: str) -> Example | None:
    for examples in dataset.eval.values():
        for example in reversed(examples):
            if f"{example.file}:{example.line}" == place:
                return example
    return None


def require_traceable(source: StoredModel, has_response: bool) -> None:
    """Refuse a model whose behaviour did not come from the text of rows that wb knows."""
    spec = source.spec
    if spec is None:
        message = "wb did not train it, so its training rows are not known"
        raise WorkbenchError(message, where=source.name, fix="Give a run; `wb runs list` names them.")
    if not _learns_rows_text(spec):
        message = (
            f"{spec.name} learns from sampled completions or from another model, not from the rows' text"
        )
        fix = "If it began from another run, blame that run."
        raise WorkbenchError(message, where=source.name, fix=fix)
    if has_response and source.is_classifier:
        message = "a reward model: it scores completions, and writes none"
        fix = "With no prompt, `wb blame` lists the pairs that it still ranks the other way."
        raise WorkbenchError(message, where=source.name, fix=fix)


class TrainedRows:
    """The examples that a run had trained on by the step of the given weights."""

    def __init__(self, source: StoredModel, progress: Progress) -> None:
        assert source.run and source.job  # see `require_traceable`
        self.reader = RunReader(source.run)
        self.dataset = _dataset_of(source, progress)
        self.step = _step_of(source, self.reader)
        drawn = Counter(index for step in range(1, self.step + 1) for index in self.dataset.batch(step))
        for index in source.job.masked_examples:
            del drawn[index]
        self.visits = dict(sorted(drawn.items()))
        """By index into `Dataset.train`, how often each example was trained on."""
        self.examples = self.dataset.train.select(list(self.visits))

    @cached_property
    def _by_row(self) -> dict[tuple[str, int, int], list[int]]:
        # The row's number tells apart the rows of a JSON file that is all on one line.
        rows: dict[tuple[str, int, int], list[int]] = {}
        for index, example in zip(self.visits, self.examples, strict=True):
            rows.setdefault((example.file, example.line, example.row), []).append(index)
        return rows

    def ranked(self, scores: Mapping[int, float], are_additive: bool) -> list[BlamedRow]:
        """Rank the rows, the highest first, by the sum or else the highest of their examples' scores."""
        combine = sum if are_additive else max
        rows = [
            BlamedRow(file, line, combine(scores[index] for index in indices), indices)
            for (file, line, _), indices in self._by_row.items()
        ]
        return sorted(rows, key=lambda row: -row.score)

    def require_enough_to_verify(self, top: int) -> None:
        """Refuse a `top` that leaves too few other rows to draw as many at random."""
        count = len(self._by_row)
        if 2 * top > count:
            message = f"--verify needs as many other rows to compare with, and the run has {count:,} in all"
            raise WorkbenchError(message, where="--top", fix=f"Give at most {count // 2:,}.")

    def sample(self, max_tokens: int) -> list[Example]:
        """Draw examples at random, the same each time, until they have about `max_tokens` tokens."""
        positions = list(range(len(self.examples)))
        random.Random(0).shuffle(positions)
        chosen, tokens = [], 0
        for position in positions:
            chosen.append(self.examples[position])
            tokens += len(chosen[-1].input_ids)
            if tokens >= max_tokens:
                break
        return chosen

    def later_losses(self) -> dict[int, list[float]]:
        """Return each example's recorded loss at every step that trained on it, but the first."""
        losses: dict[int, list[float]] = {}
        for record in step_files.since(self.reader, "rows", 1):
            if record["step"] > self.step:
                break
            for index, loss in zip(record["index"], record["loss"], strict=True):
                losses.setdefault(index, []).append(math.nan if loss is None else float(loss))
        return {index: list(filter(math.isfinite, values[1:])) for index, values in losses.items()}

    def held_out(self, place: str) -> Example:
        """Return the held-out example at FILE:LINE. Of a conversation's several, return the last."""
        if (example := _held_out_at(self.dataset, place)) is not None:
            return example
        fix = "Write FILE:LINE as `wb eval` or the dashboard's evals view shows it, or give --prompt."
        raise WorkbenchError(f"the run held out no row at {place}", where="--row", fix=fix)


def random_rows(ranked: Sequence[BlamedRow], count: int) -> list[BlamedRow]:
    """Draw `count` of the rows that are not among the top `count`, the same each time."""
    others = sorted(ranked[count:], key=lambda row: row.indices)
    return random.Random(0).sample(others, count)
