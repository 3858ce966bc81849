"""Read from a trial's run how it stands at the end of a rung: its score, or why it has none."""

import math
from statistics import fmean

from workbench.runs.evaluations import BASELINE_STEP, Evaluations, merit, ranking
from workbench.runs.reader import RunReader

RECENT_STEPS = 5
"""How many of the last steps' losses are averaged to tell whether a run has diverged."""


def has_reached(reader: RunReader, stop: int) -> bool:
    """Return whether the run has trained, saved and evaluated up to `stop`, or has finished before it."""
    if reader.status == "finished":
        return True
    if reader.is_live or stop >= reader.job.steps:
        return False
    return max(reader.run.checkpoints(), default=0) >= stop and max(reader.evaluations, default=0) >= stop


def _evaluations_until(reader: RunReader, stop: int) -> Evaluations:
    """Return the trained steps' evaluations, but none that a resume by hand has added beyond `stop`."""
    last = next((step for step in reader.evaluations if step >= stop), stop)
    return {step: values for step, values in reader.evaluations.items() if BASELINE_STEP < step <= last}


def standing(reader: RunReader, stop: int) -> tuple[float, float]:
    """Return what a trial is ranked by, higher being better: the `ranking` of its best step up to `stop`."""
    rankings = [ranking(values, reader.best_key) for values in _evaluations_until(reader, stop).values()]
    return max(rankings, default=(-math.inf, -math.inf))


def score(reader: RunReader, stop: int) -> float | None:
    """Return the run's best value of `eval.best_by` up to `stop`, or None if it has no finite one."""
    best, _ = standing(reader, stop)
    if best == -math.inf:
        return None
    return -best if reader.best_key == "eval_loss" else best


def divergence(reader: RunReader) -> str | None:
    """Say how the run has diverged, or return None if it has not."""
    if not reader.metrics:
        return None
    if reader.status == "failed" and reader.run.replay.is_dir() and reader.metrics[-1]["skipped"]:
        return f"its steps up to {reader.step} were skipped as not finite"
    evaluated = max(reader.evaluations, default=BASELINE_STEP)
    if evaluated > BASELINE_STEP and merit(reader.evaluations[evaluated], "eval_loss") == -math.inf:
        return f"its evaluation loss is not finite at step {evaluated}"
    if reader.spec is None or reader.spec.samples:  # a policy gradient's loss says nothing of progress
        return None

    # Weights can be ruined and still finite. The training loss shows that, whereas the evaluation loss also
    # rises under overfitting, while a task's score may still improve.
    losses = [entry.get("loss") for entry in reader.metrics]
    finite = [loss for loss in losses if loss is not None and math.isfinite(loss)]
    if not finite:
        return None
    if losses[-1] is None or not math.isfinite(losses[-1]):
        return f"its loss is not finite at step {reader.step}" if reader.status == "failed" else None
    start = max(finite[0], (reader.baseline or {}).get("eval_loss") or 0.0)
    recent = fmean(finite[-RECENT_STEPS:])
    if recent > 2 * start + 1:
        return f"its loss rose from {finite[0]:.3g} to {recent:.3g} by step {reader.step}"
    return None


def was_killed(reader: RunReader) -> bool:
    """Return whether the newest attempt died without an error of its own, so that a resume may succeed."""
    if reader.status == "failed":
        return not any(reader.attempt.failure(rank).exists() for rank in range(reader.job.plan["world_size"]))
    return reader.status == "lost"
