"""Tabulates a task with few distinct references: each class's precision and recall, and the confusions."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from workbench.scoring.json_answers import find_json
from workbench.scoring.number_answers import final_number
from workbench.scoring.rows import ScoredRow

MAX_CLASSES = 20
MAX_LABEL_LENGTH = 80


@dataclass(frozen=True)
class ClassScore:
    """How well one class is predicted."""

    label: str
    rows: int
    """How many rows have it as their reference."""
    predicted: int
    precision: float | None
    """The share of its predictions that are right. None if it is never predicted."""
    recall: float


@dataclass(frozen=True)
class Confusion:
    """How many rows of one class were given another."""

    reference: str
    predicted: str | None
    """None: a completion that is none of the classes."""
    rows: int


@dataclass(frozen=True)
class ClassReport:
    """The classes and the confusions, each with the most frequent first."""

    classes: list[ClassScore]
    confusions: list[Confusion]

    def to_json(self) -> dict[str, Any]:
        """Return `classes` and `confusions` as plain data."""
        return asdict(self)


def _json_value(text: str) -> Hashable:
    fields = find_json(text)
    if fields is None:
        return None
    # An empty list or object cannot be hashed, and its type says all of it.
    return frozenset((path, kind, leaf or None) for path, (kind, leaf) in fields.items())


_READERS: dict[str, Callable[[str], Hashable]] = {
    "exact": str.strip,
    "number": final_number,
    "json": _json_value,
}
"""What each check takes a text's answer to be."""


def class_report(rows: Sequence[ScoredRow]) -> ClassReport | None:
    """Tabulate the rows, or return None unless their references are a few short texts that recur.

    A completion predicts the class that it matches under the first of `exact`, `number` and `json` that the
    rows were scored by, so that the table agrees with that score. With none of them, it is under `exact`.
    """
    texts = [
        (row.reference.strip(), row.completion)
        for row in rows
        if row.reference is not None and row.completion is not None
    ]
    if not texts or max(len(reference) for reference, _ in texts) > MAX_LABEL_LENGTH:
        return None
    check = next((name for name in rows[0].scores if name in _READERS), None)
    read = _READERS[check or "exact"]
    # Of two spellings of one answer, such as 7 and 7.0, the first in sorted order names the class.
    labels = {read(reference): reference for reference in sorted({text for text, _ in texts}, reverse=True)}
    if None in labels or not 2 <= len(labels) <= min(MAX_CLASSES, len(texts) / 2):
        return None
    answers = [(labels[read(reference)], labels.get(read(completion))) for reference, completion in texts]
    cells = Counter(answers)
    sizes = Counter(reference for reference, _ in answers)
    predictions = Counter(given for _, given in answers)
    if check is None and predictions[None] == len(answers):
        return None  # only the user's scorer knows how these completions name a class

    classes = []
    for label in sorted(sizes, key=lambda label: (-sizes[label], label)):
        right, predicted = cells[label, label], predictions[label]
        precision = right / predicted if predicted else None
        classes.append(ClassScore(label, sizes[label], predicted, precision, right / sizes[label]))
    confusions = [Confusion(label, given, count) for (label, given), count in cells.items() if label != given]
    confusions.sort(key=lambda confusion: (-confusion.rows, confusion.reference, confusion.predicted or ""))
    return ClassReport(classes, confusions)
