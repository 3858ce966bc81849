"""The settings and the model that a run was launched with, though its project may have moved since."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from workbench.config.document import Document
from workbench.config.project import FILE_NAME, Override, Project, build
from workbench.errors import WorkbenchError
from workbench.models.locate import locate_model
from workbench.runs.job import Job
from workbench.runs.layout import Run


def as_trained(run: Run, job: Job, has_tokenizer: bool, overrides: Sequence[Override]) -> Project:
    """Another trainer's settings are not wb's, so its run has the defaults."""
    settings: dict[str, Any] = {}
    if job.settings["objective"] != "external":
        settings = job.settings | {"dtype": job.plan["dtype"], "stages": {}}
        if has_tokenizer:  # which holds the template, whatever has become of its file
            settings["data"] = settings["data"] | {"chat_template": None}
    recorded = [Override((key,), value, f"run {run.name}", typed=False) for key, value in settings.items()]
    around = run.path.parent.parent
    root = around if (around / FILE_NAME).is_file() or not os.path.isdir(job.project) else Path(job.project)
    return reading_as(build(root, Document("", FILE_NAME), [*recorded, *overrides]), job)


def starting_model(project: Project, job: Job) -> str:
    if os.path.isdir(job.model) or not os.path.isabs(job.model):
        return job.model
    if project.settings.model == "tiny" or project.path(project.settings.model).is_dir():
        return locate_model(project)
    if (moved := recorded_model(job, project)) and os.path.isdir(moved):
        return moved
    raise WorkbenchError("the model that the run began from is gone", where=job.model, fix="Put it back.")


def reading_as(project: Project, job: Job) -> Project:
    """So that the same files give the job's own tokens again."""
    day = project.day
    if "day" in job.data:
        day = date.fromisoformat(job.data["day"])
    elif job.data.get("train"):  # it recorded none, but its tokens were made on that day
        with suppress(OSError):
            facts = project.cache / job.data["train"][0]["folder"] / "facts.json"
            day = date.fromtimestamp(facts.stat().st_mtime)
    return replace(project, day=day, short_floats=job.data.get("short_floats", not job.data))


def recorded_model(job: Job, project: Project) -> str | None:
    """The run's own model, though the project may have moved and `run:latest` may mean another by now."""
    if not project.settings.model.startswith("run:") or project.settings.model != job.settings["model"]:
        return None
    return (
        job.model if Path(job.model).is_dir() else str(project.runs / Path(job.model).parent.name / "model")
    )
