"""Recovers the settings and the model that a run was launched with, even if its project has since moved.

They come from the run's `Job`, the record that is written at each launch.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from workbench.config.document import Document
from workbench.config.project import Override, Project, build
from workbench.config.root import FILE_NAME
from workbench.config.schema import Settings
from workbench.errors import WorkbenchError
from workbench.models.hub import at_revision
from workbench.models.locate import locate_model
from workbench.runs.job import Job
from workbench.runs.layout import Run


def project_as_trained(run: Run, job: Job, has_tokenizer: bool, overrides: Sequence[Override]) -> Project:
    """Rebuild the project as the run was trained, with `overrides` applied on top.

    `has_tokenizer` says that the tokenizer which the run saved will be used. A run that another trainer
    recorded gets the default settings, since its own are not wb's.
    """
    settings: dict[str, Any] = {}
    if not job.is_external:
        settings = job.settings | {"dtype": job.plan["dtype"], "stages": {}}
        if has_tokenizer:  # it holds the chat template, whose own file may be gone
            settings["data"] = settings["data"] | {"chat_template": None}
    recorded = [Override((key,), value, f"run {run.name}", typed=False) for key, value in settings.items()]
    project = build(_project_folder(run, job), Document("", FILE_NAME), [*recorded, *overrides])
    return with_recorded_reading(project, job)


def _project_folder(run: Run, job: Job) -> Path:
    """Return the project that the run lies in. For a run that was copied out, return the one it came from."""
    above_runs = run.path.parent.parent
    if not (above_runs / FILE_NAME).is_file() and os.path.isdir(job.project):
        return Path(job.project)
    return above_runs


def starting_model(project: Project, job: Job) -> str:
    """Return the model that the run started from, looking in the project if its recorded folder is gone."""
    if not os.path.isabs(job.model):
        return _at_recorded_commit(job, "model", job.model)
    if os.path.isdir(job.model):
        return job.model
    if project.settings.model == "tiny" or project.path(project.settings.model).is_dir():
        return locate_model(project)
    moved = recorded_model(job, project)
    if moved and os.path.isdir(moved):
        return moved
    raise WorkbenchError("the model that the run began from is gone", where=job.model, fix="Put it back.")


def recorded_model(job: Job, project: Project) -> str | None:
    """Return the folder that `model: run:NAME` meant at the launch, since `run:latest` changes its meaning.

    Return None if the setting names no run, or was changed since the launch.
    """
    name = project.settings.model
    if not name.startswith("run:") or name != job.settings["model"]:
        return None
    if Path(job.model).is_dir():
        return job.model
    run_name = Path(job.model).parent.name
    return str(project.runs / run_name / "model")  # the project has moved


def recorded_hub_model(job: Job, project: Project, key: str) -> str | None:
    """Return the Hugging Face model that the setting `key` meant at the launch, with its commit.

    Return None if the setting named a folder, or was changed since the launch.
    """
    model = job.model if key == "model" else job.model_of(project.settings.named_models[key])
    at_launch = Project(project.root, Settings.model_validate(job.settings))
    if not model or os.path.isabs(model) or at_launch.value(key) != project.value(key):
        return None
    return _at_recorded_commit(job, key, model)


def _at_recorded_commit(job: Job, key: str, model: str) -> str:
    """A job of the first release has the bare name, and a commit only among its frozen models."""
    return at_revision(model, job.extras.get("frozen", {}).get(key, {}).get("revision"))


def with_recorded_reading(project: Project, job: Job) -> Project:
    """Make the project read its files as the job did, so that the same files give the same tokens."""
    day = project.day
    if "day" in job.data:
        day = date.fromisoformat(job.data["day"])
    elif job.data.get("train"):  # no date was recorded, so take the one on which its tokens were cached
        with suppress(OSError):
            facts = project.cache / job.data["train"][0]["folder"] / "facts.json"
            day = date.fromtimestamp(facts.stat().st_mtime)
    # A job that recorded its data without these keys read the long digits, and took finished turns.
    corrections = ("short_floats", "as_prompted", "detects_labels", "corrects_rows")
    made: dict[str, Any] = {name: job.data.get(name, not job.data) for name in corrections}
    return replace(project, day=day, **made)
