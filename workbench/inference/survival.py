"""Works out how much of a fine-tune's gain over its base an export keeps, from the three models' rows.

    kept = (exported - base) / (trained - base)

The field names of the classes here are keys of `wb export --json`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from workbench.scoring.comparison import Verdict, compare
from workbench.scoring.rows import LOSS, ScoredRow, comparable_scores, mean_loss, mean_scores

MARGIN = "margin"
"""What preference pairs have in place of a loss: the chosen side's log-probability or score, less the
rejected side's."""
KEPT_ENOUGH = 0.9
"""A gain is lost if less of it is kept, and the fall from the trained model is beyond noise."""
KEPT_TOO_LITTLE = 0.75
"""A gain is lost if less of it is kept, even if the rows are too few to rule out noise."""

Engine = Literal["transformers", "llama.cpp", "dequantized"]
"""What ran the export. `dequantized` is transformers, on the weights of a GGUF file."""


@dataclass(frozen=True)
class Measure:
    """The loss or one score, as a mean over the checked rows. A mean that is not finite is None."""

    metric: str
    base: float | None
    """Also None if the base could not be run."""
    trained: float | None
    exported: float | None
    gain: Verdict
    """The trained model against its base, as `wb eval` would judge it."""
    kept: float | None
    """The share of the gain that the export has. None unless `gain` is `better`."""
    is_lost: bool


@dataclass(frozen=True)
class Flip:
    """A row to which the export gives another score than the trained model does."""

    file: str
    line: int
    metric: str
    trained: float
    exported: float
    trained_completion: str | None
    exported_completion: str | None


@dataclass(frozen=True)
class Survival:
    """How the export does on the run's held-out rows."""

    engine: Engine
    rows: int
    """How many examples were checked."""
    held_out: int
    """How many the run holds out."""
    measures: list[Measure]
    flipped: list[Flip]
    """One for each such row, by the first score that differs."""
    kept_by: str | None = None
    """If a gain is lost, the first more exact format that was tried and lost none."""

    @property
    def lost(self) -> list[Measure]:
        """The measures whose gain is lost."""
        return [measure for measure in self.measures if measure.is_lost]


@dataclass(frozen=True)
class GgufCheck:
    """What was compared between a GGUF file and its source, and found the same."""

    engine: Engine | None
    """None if nothing could run the file."""
    texts: int
    """How many texts were tokenized."""
    stop_tokens: list[int]
    tensors: int
    unchecked: list[str]
    """What the check could not see, in words."""


def _mean(rows: Sequence[ScoredRow] | None, metric: str) -> float | None:
    if rows is None:
        return None
    mean = mean_loss(rows) if metric == LOSS else mean_scores(rows)[metric]
    return mean if mean is not None and math.isfinite(mean) else None


def _measure(
    metric: str, base: Sequence[ScoredRow] | None, trained: Sequence[ScoredRow], exported: Sequence[ScoredRow]
) -> Measure:
    before, after, now = (_mean(rows, metric) for rows in (base, trained, exported))
    gain: Verdict = compare(trained, base, metric).verdict if base else "not comparable"
    if now is None or gain != "better":
        return Measure(metric, before, after, now, gain, None, is_lost=now is None and after is not None)
    assert before is not None and after is not None
    kept = (now - before) / (after - before)
    is_worse = compare(exported, trained, metric).verdict == "worse"
    is_lost = kept < (KEPT_ENOUGH if is_worse else KEPT_TOO_LITTLE)
    return Measure(metric, before, after, now, gain, kept, is_lost)


def measures_of(
    base: Sequence[ScoredRow] | None, trained: Sequence[ScoredRow], exported: Sequence[ScoredRow]
) -> list[Measure]:
    """Compare the three by the loss and by each score. They have the same rows, in the same order."""
    metrics = [LOSS] if trained[0].loss is not None else []
    metrics += comparable_scores(trained, exported, base or [])
    return [_measure(metric, base, trained, exported) for metric in metrics]


def flips_of(trained: Sequence[ScoredRow], exported: Sequence[ScoredRow]) -> list[Flip]:
    """List the rows whose score has changed. A margin is no such score: rounding changes every row's."""
    flips = []
    for old, new in zip(trained, exported, strict=True):
        changed = (
            name
            for name, score in old.scores.items()
            if name != MARGIN and new.scores.get(name, score) != score
        )
        if metric := next(changed, None):
            scores = old.scores[metric], new.scores[metric]
            flips.append(Flip(old.file, old.line, metric, *scores, old.completion, new.completion))
    return flips
