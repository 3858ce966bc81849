"""Tabulates a task with few distinct references: each class's precision and recall, and the confusions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from workbench.scoring.rows import ScoredRow

MAX_CLASSES = 20
MAX_LABEL_LENGTH = 80


@dataclass(frozen=True)
class ClassScore:
    """How well one class is predicted. A completion predicts the class that it equals, as under `exact`."""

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


def class_report(rows: Sequence[ScoredRow]) -> ClassReport | None:
    """Tabulate the rows, or return None unless their references are a few short texts that recur."""
    answers = [
        (row.reference.strip(), row.completion.strip())
        for row in rows
        if row.reference is not None and row.completion is not None
    ]
    sizes = Counter(reference for reference, _ in answers)
    if not 2 <= len(sizes) <= min(MAX_CLASSES, len(answers) / 2) or max(map(len, sizes)) > MAX_LABEL_LENGTH:
        return None
    cells = Counter((reference, given if given in sizes else None) for reference, given in answers)
    predictions = Counter(given for _, given in answers)

    classes = []
    for label in sorted(sizes, key=lambda label: (-sizes[label], label)):
        right, predicted = cells[label, label], predictions[label]
        precision = right / predicted if predicted else None
        classes.append(ClassScore(label, sizes[label], predicted, precision, right / sizes[label]))
    confusions = [Confusion(label, given, count) for (label, given), count in cells.items() if label != given]
    confusions.sort(key=lambda confusion: (-confusion.rows, confusion.reference, confusion.predicted or ""))
    return ClassReport(classes, confusions)
