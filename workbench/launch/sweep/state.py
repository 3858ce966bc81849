"""A sweep's record, `runs/.sweeps/NAME/sweep.json`: what it trains, and what it has decided.

How far a trial has trained is read from its run. The record changes once a rung is over, in one atomic write,
so a sweep that is killed at any moment continues with the same decisions.
"""

import json
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any

from workbench.config.project import Project
from workbench.files import write_text
from workbench.runs.job import SettingsDump
from workbench.runs.layout import Run, read_json
from workbench.runs.reader import RunReader

SWEEPS_FOLDER = ".sweeps"
RECORD = "sweep.json"
OUTSCORED, DIVERGED, FAILED = "outscored", "diverged", "failed"
"""Why a trial is dropped."""


@dataclass
class SweepTrial:
    """One combination of a sweep. A new field needs a default, so that stored sweeps keep opening."""

    name: str
    """The name of its run."""
    values: dict[str, Any]
    settings: SettingsDump
    """What the command asked for, before `Sweep.pins`."""
    inputs: str
    """The digest of its tokens and models when the sweep began."""
    stops: list[int]
    """The step at which it ends each rung. The last is the length of its run."""
    steps: int = 0
    """The steps that it had trained when it was last looked at."""
    score: float | None = None
    """Its best score in those steps."""
    rung: int = 0
    """The last rung that it took part in, from 0."""
    dropped: str | None = None
    """`OUTSCORED`, `DIVERGED` or `FAILED`. None while it is in the running, and for the winner."""
    reason: str | None = None
    """Why it was dropped, in words."""
    gpus: list[str] = field(default_factory=list)
    """The GPUs of its newest attempt, which a continued sweep leaves to it while it is live."""


@dataclass
class Sweep:
    """A sweep. Every field but `runs` and `name` is stored."""

    runs: Path
    """The project's folder of runs."""
    name: str
    metric: str
    """`eval.best_by`."""
    sizes: list[int]
    """The number of trials in each rung."""
    day: str
    """The date for a chat template that writes one, so that a trial after midnight has the same tokens."""
    pins: dict[str, str]
    """By key, what `run:latest` meant before the first trial became the latest run."""
    trials: list[SweepTrial] = field(default_factory=list)
    rung: int = 0
    """The rung that is being trained."""
    best: str | None = None
    """The winner's name, once the sweep has finished."""

    @property
    def folder(self) -> Path:
        """The sweep's own folder."""
        return self.runs / SWEEPS_FOLDER / self.name

    @property
    def contenders(self) -> list[SweepTrial]:
        """The trials that have not been dropped."""
        return [trial for trial in self.trials if not trial.dropped]

    def run(self, trial: SweepTrial) -> Run:
        """Return the trial's run, which need not exist."""
        return Run(self.runs / trial.name)

    def reader(self, trial: SweepTrial) -> RunReader | None:
        """Open the trial's run, or return None if it does not exist."""
        run = self.run(trial)
        return RunReader(run) if run.marker.is_file() else None

    def pinned(self, project: Project) -> Project:
        """Give the settings whose meaning changes with time the meaning that they had at the start."""
        pins = {key: value for key, value in self.pins.items() if project.value(key) == "run:latest"}
        return replace(project.changed(pins), day=date.fromisoformat(self.day))

    def write(self) -> None:
        """Write the record atomically."""
        stored = {key: value for key, value in asdict(self).items() if key not in ("runs", "name")}
        self.folder.mkdir(parents=True, exist_ok=True)
        write_text(self.folder / RECORD, json.dumps(stored))

    @classmethod
    def read(cls, runs: Path, name: str) -> "Sweep | None":
        """Read the sweep called `name`. Return None if there is none."""

        def convert(stored: dict[str, Any]) -> Sweep:
            trials = [SweepTrial(**fields) for fields in stored.pop("trials")]
            return cls(runs, name, trials=trials, **stored)

        record = runs / SWEEPS_FOLDER / name / RECORD
        return read_json(record, convert) if record.is_file() else None


def sweep_names(runs: Path) -> list[str]:
    """List the names of the sweeps on record, the one that was last active first."""
    records = sorted((runs / SWEEPS_FOLDER).glob(f"*/{RECORD}"), key=lambda path: -path.stat().st_mtime)
    return [record.parent.name for record in records]
