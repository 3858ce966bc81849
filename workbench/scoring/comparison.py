"""Sets one model's rows against another's: the paired difference, its 95 % interval and a verdict."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from workbench.errors import WorkbenchError
from workbench.scoring.intervals import jackknife_interval, score_interval
from workbench.scoring.rows import LOSS, ScoredRow, paired

Verdict = Literal["better", "worse", "within noise", "not comparable"]


@dataclass(frozen=True)
class Comparison:
    """One model set against another, by one score or by the loss."""

    model: str
    against: str
    metric: str
    difference: float
    """The model's mean less the other's."""
    low: float
    high: float
    """With `low`, the bounds of the 95 % interval. They are not finite if the rows cannot give one."""
    better: int
    worse: int
    """With `better`, counts rows. A better row has a higher score, or a lower loss."""
    rows: int
    """How many rows both models have a value for. No other row counts."""
    verdict: Verdict
    """`not comparable`: a loss is not finite, or the two are means over different tokens."""

    def to_json(self) -> dict[str, Any]:
        """Return an entry of `comparisons` in the JSON of `wb eval`. What is not finite is null."""
        return {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in asdict(self).items()
        }


def compare(rows: Sequence[ScoredRow], against: Sequence[ScoredRow], metric: str) -> Comparison:
    """Compare two models on the rows that both have, by the score `metric` or by `loss`.

    The interval says how the difference would vary over other rows of the same kind, not over other seeds.
    """
    pairs = [pair for pair in paired(rows, against) if all(_weight(row, metric) for row in pair)]
    if not pairs:
        fix = "Evaluate both on the same data."
        raise WorkbenchError(f"the two models have no row in common with a value of {metric}", fix=fix)
    values = np.array([[row.value(metric) for row in pair] for pair in pairs], np.float64)
    weights = np.array([[_weight(row, metric) for row in pair] for pair in pairs], np.float64)
    with np.errstate(all="ignore"):  # a loss may be NaN or infinite
        means = (values * weights).sum(0) / weights.sum(0)
        difference = float(means[0] - means[1])
        changes = values[:, 0] - values[:, 1]
    if not math.isfinite(difference):
        low, high = math.nan, math.nan
    elif metric == LOSS:
        low, high = jackknife_interval(values, weights)
    else:
        low, high = score_interval(values)

    sign = -1 if metric == LOSS else 1
    gains = sign * changes
    verdict: Verdict = "within noise"
    if not math.isfinite(difference) or (weights[:, 0] != weights[:, 1]).any():
        verdict = "not comparable"
    elif low > 0 or high < 0:
        verdict = "better" if sign * difference > 0 else "worse"
    better, worse = int((gains > 0).sum()), int((gains < 0).sum())
    model, other = pairs[0]
    return Comparison(
        model.model, other.model, metric, difference, low, high, better, worse, len(pairs), verdict
    )


def _weight(row: ScoredRow, metric: str) -> int:
    if row.value(metric) is None:
        return 0
    return row.tokens if metric == LOSS else 1
