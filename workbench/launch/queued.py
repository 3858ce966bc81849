"""Ask Slurm which jobs are queued or running, and record which runs a submitted job needs.

A job that waits in the queue has written nothing into a run's folder, so only Slurm knows that it is coming.
"""

import json
import os
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.files import write_text
from workbench.launch.prepare import PreparedLaunch
from workbench.models.adapters import base_of
from workbench.objectives import OBJECTIVES
from workbench.runs.job import Job
from workbench.runs.layout import read_json_if_intact

SUBMISSIONS_FOLDER = ".slurm"
SQUEUE_SECONDS = 30


@dataclass(frozen=True)
class QueuedJob:
    """A Slurm job that has not ended."""

    id: str
    state: str
    """Such as `pending` or `running`."""
    name: str
    folder: str
    """Its working folder."""


def local_models(job: Job) -> dict[str, str]:
    """Map the dotted key of each model that a job reads from a folder to that folder."""
    models = {"model": job.model}
    if spec := OBJECTIVES.get(job.settings["objective"]):
        models |= {key: job.model_of(role) or "" for key, role in spec.model_keys.items()}
    return {key: model for key, model in models.items() if os.path.isabs(model)}


@dataclass(frozen=True)
class Submission:
    """What a job that wb submitted reads when it starts. The fields are the keys of `runs/.slurm/ID.json`."""

    continues: list[str]
    """The names of the runs that it resumes or forks."""
    models: list[str]
    """The folders of its models."""

    @classmethod
    def of(cls, launches: Sequence[PreparedLaunch]) -> "Submission":
        """Describe a job that makes these launches."""
        continues = [launch.spec.earlier.run.name for launch in launches if launch.spec.earlier]
        models = [model for launch in launches for model in local_models(launch.job).values()]
        return cls(continues, list(dict.fromkeys(filter(os.path.isabs, [*models, *map(base_of, models)]))))

    def write(self, runs: Path, job_id: str) -> None:
        """Store the record of the job with this id in the project's folder of runs."""
        (runs / SUBMISSIONS_FOLDER).mkdir(parents=True, exist_ok=True)
        write_text(runs / SUBMISSIONS_FOLDER / f"{job_id}.json", json.dumps(asdict(self)))


def submissions(runs: Path, jobs: Iterable[QueuedJob]) -> dict[QueuedJob, Submission]:
    """Return the records of those of `jobs` that were submitted for the folder `runs`."""
    found = {}
    for job in jobs:
        path = runs / SUBMISSIONS_FOLDER / f"{job.id}.json"
        if path.is_file() and (record := read_json_if_intact(path, lambda content: Submission(**content))):
            found[job] = record
    return found


def queued_jobs() -> list[QueuedJob] | None:
    """List the jobs of all users, but for the one that this process is in. None: this host has no Slurm."""
    if not shutil.which("squeue"):
        return None
    # Variables such as SQUEUE_PARTITION would hide jobs.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    command = ["squeue", "--all", "--noheader", "--format=%i\t%T\t%j\t%Z"]
    try:
        result = subprocess.run(
            command, env=env, capture_output=True, text=True, errors="replace", timeout=SQUEUE_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise WorkbenchError(f"squeue failed: {error}") from None
    if result.returncode:
        raise WorkbenchError(f"squeue failed: {' '.join(result.stderr.split())[:300]}")
    rows = [line.split("\t", 3) for line in result.stdout.splitlines() if line.count("\t") >= 3]
    jobs = [QueuedJob(job_id, state.lower(), name, folder) for job_id, state, name, folder in rows]
    return [job for job in jobs if job.id != os.environ.get("SLURM_JOB_ID")]
