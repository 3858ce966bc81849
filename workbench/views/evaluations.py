"""Turn a run's evaluations into curves of their own, which start from the baseline and know the best step."""

import numpy as np

from workbench.runs.curves import Curves
from workbench.views import metrics
from workbench.views.best import proven_best_step

PREFIX = "eval_"
_CUT = "eval_cut"
"""The share of the held-out completions that hit the token limit."""
_ALWAYS_APART = ("reward", "accuracy")
"""Their evaluations get charts of their own, as the loss's do, though they are also measured in training."""


def is_evaluation(metric: str) -> bool:
    """Return whether a metric is measured on the held-out rows."""
    return metric.startswith(PREFIX)


def is_result(metric: str) -> bool:
    """Return whether a metric says how good the model is on the held-out rows: their loss, or a score."""
    return is_evaluation(metric) and metric != _CUT


def baseline(run: Curves, metric: str) -> float | None:
    """Return an evaluation metric's value before step 1, if the run recorded one."""
    value = (run.reader.baseline or {}).get(metric)
    return float(value) if is_evaluation(metric) and isinstance(value, int | float) else None


def has_values(run: Curves, metric: str) -> bool:
    """Return whether the run has any value of a metric, be it only the baseline."""
    return metric in run.names or baseline(run, metric) is not None


def starred_step(run: Curves) -> int | None:
    """Return the step to mark as the best, if one deserves it."""
    step: int | None = run.cached("starred step", lambda: proven_best_step(run.reader))
    return step


def points(run: Curves, metric: str, axis: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the step, the position on this x-axis and the value of each evaluation, the baseline first."""
    indices, values = run.column(metric)
    if len(indices):
        steps, x = run.steps[indices], run.axis(axis)[indices]
    else:
        steps = x = np.empty(0)
    first = baseline(run, metric)
    if first is None or 0 in steps[:1]:  # another trainer's evaluation at step 0 is an entry like any other
        return steps, x, values
    return np.append(0, steps), np.append(0, x), np.append(first, values)


def charted(*runs: Curves) -> list[str]:
    """List the metrics that get a chart: the lead metric, its evaluation, the scores, and then the others."""
    trained = {name for run in runs for name in run.names}
    lead, *others = metrics.charted(*runs)
    # Until the first evaluation of the trained model, a score has no value but its baseline.
    early = {name for run in runs for name in run.reader.baseline or {} if baseline(run, name) is not None}
    others += sorted({name.removeprefix(PREFIX) for name in early} - {lead, *others})

    scores = [name for name in others if name != "loss" and (name in _ALWAYS_APART or name not in trained)]
    scores.sort(key=lambda name: PREFIX + name != runs[0].reader.best_key)
    names = [PREFIX + name for name in (lead, *scores) if PREFIX + name != _CUT]
    for name in others:
        names += [name, PREFIX + name] if PREFIX + name in ("eval_loss", _CUT) else [name]
    return [lead, *(name for name in names if name in trained or name in early)]
