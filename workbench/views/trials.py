"""Name the trials of a sweep by the values in which they differ."""

import json
from collections.abc import Sequence

from workbench.runs.curves import Curves
from workbench.runs.sweeps import TrialRecord
from workbench.views.text import number


def trial_of(run: Curves) -> TrialRecord | None:
    """Return the run's place in a sweep, if any. It is cached, so its `dropped` may be out of date."""
    trial: TrialRecord | None = run.cached("trial", lambda: TrialRecord.read(run.reader.run))
    return trial


def is_dropped(run: Curves) -> bool:
    """Return whether the run's sweep has dropped it. That comes after its stop, so this is not cached."""
    trial = trial_of(run) and TrialRecord.read(run.reader.run)
    return bool(trial and trial.dropped)


def _value_text(value: object) -> str:
    if isinstance(value, float):
        return number(value, 12)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def varied_values(run: Curves) -> dict[str, str]:
    """Map each setting that the run's sweep varies to the run's value. It is empty for any other run."""
    trial = trial_of(run)
    return {key: _value_text(value) for key, value in trial.values.items()} if trial else {}


def assignments(run: Curves) -> str:
    """Write a trial's values as in `train.lr=0.001 lora.rank=8`."""
    return " ".join(f"{key}={value}" for key, value in varied_values(run).items())


def shared_sweep(runs: Sequence[Curves]) -> str | None:
    """Return the name of the sweep of which all these runs are trials, if there is one."""
    sweeps = {trial.sweep if trial else None for trial in map(trial_of, runs)}
    return sweeps.pop() if len(sweeps) == 1 else None


def legend_labels(runs: Sequence[Curves]) -> tuple[str, list[str]]:
    """Return a heading and a label for each run: one sweep's varied keys and values, or else runs' names."""
    if not shared_sweep(runs):
        return "", [run.reader.run.name for run in runs]
    return "/".join(varied_values(runs[0])), ["/".join(varied_values(run).values()) for run in runs]
