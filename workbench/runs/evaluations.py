"""A run's evaluations by step, and the rules that pick the best of them and end a run early.

The worker and every reader apply these rules to the same records, so they agree, and a resume needs no state
of its own for them.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from workbench.runs.job import Job, SettingsDump
from workbench.runs.layout import Run
from workbench.runs.lines import Tail, parse

BASELINE_STEP = 0
"""The step under which the evaluation before step 1 is recorded."""

Evaluations: TypeAlias = dict[int, dict[str, Any]]
"""The `eval_` values of each evaluated step, in the order of the steps. The baseline is among them."""


def values_of(record: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the `eval_` values out of a record."""
    return {name: value for name, value in record.items() if name.startswith("eval_")}


def up_to(evaluations: Evaluations, start_step: int) -> Evaluations:
    """Return the evaluations that still hold for an attempt which starts from `start_step`.

    One that starts from the beginning may have another model or other data, so it keeps no baseline.
    """
    return {step: values for step, values in evaluations.items() if start_step and step <= start_step}


def read_evaluations(run: Run) -> Evaluations:
    """Return what `RunReader.evaluations` holds, without parsing the record of every step."""
    evaluations: Evaluations = {}
    for attempt in run.attempts():
        evaluations = up_to(evaluations, Job.read(attempt).start_step)
        for lines in Tail(attempt.records).read():
            for record in (parse(line) for line in lines if b'"eval_loss"' in line):
                if "eval_loss" in record and type(record.get("step")) is int:
                    evaluations[record["step"]] = values_of(record)
    return evaluations


def best_key(settings: SettingsDump) -> str:
    """Return the recorded name of the value that `eval.best_by` chooses, such as `eval_exact`."""
    section = settings.get("eval")
    return "eval_" + (section.get("best_by", "loss") if isinstance(section, dict) else "loss")


def merit(values: Mapping[str, Any], key: str) -> float:
    """Return an evaluation's value of `key`, with the sign that makes higher better.

    It is minus infinity if that value or the loss is missing or not finite: a model that has diverged still
    gets a score of 0, which must not pass for a result.
    """
    if not all(
        type(values.get(name)) in (int, float) and math.isfinite(values[name]) for name in (key, "eval_loss")
    ):
        return -math.inf
    return -values[key] if key == "eval_loss" else values[key]


def ranking(values: Mapping[str, Any], key: str) -> tuple[float, float]:
    """Return what steps and a sweep's trials are ranked by, higher being better: `key`, and then the loss.

    Equal scores are common. Early in a run, every step may get no row right.
    """
    return merit(values, key), merit(values, "eval_loss")


def _contenders(evaluations: Evaluations, key: str) -> list[int]:
    """List the steps that can be the best. The baseline cannot, since its weights are not the run's work."""
    steps = (step for step in evaluations if step != BASELINE_STEP)
    return [step for step in steps if merit(evaluations[step], key) > -math.inf]


def best_step(evaluations: Evaluations, key: str) -> int | None:
    """Return the trained step with the highest `ranking`, the earliest among equals, or else None."""
    return max(_contenders(evaluations, key), key=lambda step: ranking(evaluations[step], key), default=None)


def evaluations_since_best(
    evaluations: Evaluations, key: str, is_scheduled: Callable[[int], bool], first_step: int = 0
) -> int:
    """Count the latest scheduled evaluations in a row with no new best value of `key`, for `eval.patience`.

    A lower loss at an equal score does not count as one, or a score that cannot rise would never end a run.
    Evaluations on request play no part, so asking for one cannot move the run's end. `first_step` is where a
    fork began: it has to beat what it inherited, but counts only its own evaluations.
    """
    counted = {
        step: values for step, values in evaluations.items() if step <= first_step or is_scheduled(step)
    }
    reached_at = max(_contenders(counted, key), key=lambda step: merit(counted[step], key), default=0)
    return sum(step > max(reached_at, first_step) for step in counted)
