"""Record which sweep a run is a trial of, and list a sweep's runs."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from workbench.files import write_text
from workbench.runs.layout import Run, list_runs, read_json_if_intact

TRIAL_FILE = "trial.json"


@dataclass(frozen=True)
class TrialRecord:
    """What makes a run a trial of a sweep. The fields are the keys of its `trial.json`."""

    sweep: str
    """The sweep's name."""
    values: dict[str, Any]
    """The trial's value of each varied setting, by its dotted key."""
    dropped: str | None = None
    """Why the sweep trains it no further. None while it is in the running, and for the winner."""

    def write(self, run: Run) -> None:
        """Write the record into the run's folder atomically."""
        write_text(run.path / TRIAL_FILE, json.dumps(asdict(self)))

    @classmethod
    def read(cls, run: Run) -> "TrialRecord | None":
        """Read the run's record. Return None if the run is no trial, or the file is damaged."""
        try:
            return read_json_if_intact(run.path / TRIAL_FILE, lambda content: cls(**content))
        except FileNotFoundError:
            return None


def sweep_runs(folder: Path, name: str) -> list[Run]:
    """List the trials in `folder` of the sweep called `name`, oldest first. Empty if there is none."""
    return [run for run in list_runs(folder) if (trial := TrialRecord.read(run)) and trial.sweep == name]
