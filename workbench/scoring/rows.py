"""One row's completion, scores and loss, and the JSON Lines files that hold such rows."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from workbench.errors import WorkbenchError
from workbench.files import write_text
from workbench.findings import Place

LOSS = "loss"
"""The one measure of a row that is not among its scores, and for which lower is better."""


@dataclass(frozen=True, kw_only=True)
class ScoredRow:
    """One line of a predictions file."""

    model: str = ""
    file: str
    line: int
    prompt: str = ""
    reference: str | None = None
    completion: str | None = None
    """None if nothing was generated, as when only the loss is measured."""
    scores: dict[str, float] = field(default_factory=dict)
    loss: float | None = None
    """The mean over the row's `tokens`. None if it was not measured, and NaN if it was not finite."""
    tokens: int = 0
    """The loss's weight: how many tokens have a loss, or 1 for a preference pair."""
    cut: bool = False
    """Whether the completion hit the token limit."""

    def value(self, metric: str) -> float | None:
        """Return the row's loss or its score of this name, or None if it has none."""
        return self.loss if metric == LOSS else self.scores.get(metric)

    def to_line(self) -> str:
        """Return the row as one line of strict JSON, with its line break."""
        values = asdict(self)
        if self.loss is not None and not math.isfinite(self.loss):
            values["loss"] = None  # JSON has no NaN. `tokens` still shows that the loss was measured.
        text = json.dumps(values, ensure_ascii=False)
        # Half of a surrogate pair has no UTF-8, and some readers end a line at the other three.
        text = text.encode(errors="backslashreplace").decode()
        return text.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}) + "\n"

    @classmethod
    def from_line(cls, line: str | bytes) -> "ScoredRow":
        """Read what `to_line` wrote, passing over unknown keys. Raise `ValueError` for anything else."""
        values = json.loads(line)
        if isinstance(values, dict) and values.get("tokens") and values.get("loss") is None:
            values["loss"] = math.nan
        return _ROW.validate_python(values)


_ROW = TypeAdapter(ScoredRow)


def write_rows(path: Path, rows: Iterable[ScoredRow]) -> None:
    """Write a predictions file atomically."""
    write_text(path, "".join(row.to_line() for row in rows))


def read_rows(path: Path, *, unfinished: bool = False) -> list[ScoredRow]:
    """Read a predictions file. With `unfinished`, a last line that a kill cut short is left out."""
    rows = []
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.strip() or (unfinished and not line.endswith(b"\n")):
                continue
            try:
                rows.append(ScoredRow.from_line(line))
            except (ValueError, RecursionError):
                place, fix = Place(file=str(path), line=number), "Is it the right file?"
                raise WorkbenchError("is not a row of predictions", where=place, fix=fix) from None
    return rows


def mean_scores(rows: Sequence[ScoredRow]) -> dict[str, float]:
    """Return each score's mean over the rows that have it. The order of the rows does not change it."""
    values: dict[str, list[float]] = {}
    for row in rows:
        for name, score in row.scores.items():
            values.setdefault(name, []).append(score)
    return {name: math.fsum(scores) / len(scores) for name, scores in values.items()}


def mean_loss(rows: Sequence[ScoredRow]) -> float | None:
    """Return the loss as a mean over all tokens, or None if no row has one."""
    terms = [(row.loss * row.tokens, row.tokens) for row in rows if row.loss is not None and row.tokens]
    if not terms:
        return None
    return math.fsum(total for total, _ in terms) / sum(tokens for _, tokens in terms)


def _by_place(rows: Sequence[ScoredRow]) -> dict[tuple[str, int, int], ScoredRow]:
    """Key rows by file and line, and by their order where one line gives several."""
    seen: Counter[tuple[str, int]] = Counter()
    keyed = {}
    for row in rows:
        keyed[row.file, row.line, seen[row.file, row.line]] = row
        seen[row.file, row.line] += 1
    return keyed


def paired(rows: Sequence[ScoredRow], against: Sequence[ScoredRow]) -> list[tuple[ScoredRow, ScoredRow]]:
    """Pair the rows that both lists have, by file and line, in the order of `rows`."""
    others = _by_place(against)
    return [(row, others[place]) for place, row in _by_place(rows).items() if place in others]


def comparable_scores(rows: Sequence[ScoredRow], *others: Sequence[ScoredRow]) -> list[str]:
    """Name the scores of `rows` by which each of `others` can be compared with them. A row may lack any."""
    names = list(mean_scores(rows))
    for other in others:
        if pairs := paired(rows, other):
            shared = {name for row, twin in pairs for name in row.scores.keys() & twin.scores.keys()}
            names = [name for name in names if name in shared]
    return names
