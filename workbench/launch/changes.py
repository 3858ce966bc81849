"""The settings of a resumed run: its own, with what was since changed in wb.yaml or is asked for now."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from workbench.config.document import Document
from workbench.config.explain import leaf_keys
from workbench.config.project import FILE_NAME, Override, Project, build
from workbench.config.schema import Settings, keys_with
from workbench.config.traits import MAY_CHANGE_IN_FORK, MAY_CHANGE_ON_RESUME
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.models.recorded import reading_as
from workbench.runs.job import Job


def resumed_project(
    root: Path, job: Job, file_now: Settings | None, overrides: Sequence[Override], stage: str | None
) -> tuple[Project, list[Finding]]:
    recorded, then = (Project(root, Settings.model_validate(x)) for x in (job.settings, job.file_settings))
    now, edits, findings = Project(root, file_now) if file_now else then, [], []
    if not file_now:
        findings.append(
            Finding("warning", FILE_NAME, "missing or wrong, so only the run's own settings count")
        )
    for key in leaf_keys():
        if key == "stages" or now.value(key) == then.value(key):
            continue
        if recorded.value(key) == then.value(key):
            edits.append(Override(tuple(key.split(".")), now.value(key), f"edited {FILE_NAME}", typed=False))
        elif recorded.value(key) != now.value(key):
            message = f"changed, but the run keeps {json.dumps(recorded.value(key))} from its command line"
            findings.append(Finding("note", f"edited {FILE_NAME}: {key}", message))
    own = Document.of(job.settings, FILE_NAME)
    return replace(build(root, own, [*edits, *overrides]), stage=stage), findings


def pinned(project: Project, job: Job) -> Project:
    """`auto` must not mean something else on another machine, nor `run:latest` or the date on another day."""
    settings, pins = project.settings, {}
    if settings.dtype == "auto":
        pins["dtype"] = job.plan["dtype"]
    if settings.rollouts and settings.rollouts.reward_model == "run:latest" and "reward_model" in job.extras:
        pins[f"{settings.objective}.reward_model"] = f"run:{Path(job.extras['reward_model']).parent.name}"
    return reading_as(project.changed(pins), job)


def differences(project: Project, job: Job, fork: bool = False) -> tuple[list[Finding], dict[str, str]]:
    """The changes that leave the run a continuation of itself, and by key those that do not."""
    recorded = pinned(Project(project.root, Settings.model_validate(job.settings)), job)
    project, findings, breaking = pinned(project, job), [], {}
    for key in leaf_keys():
        before, now = json.dumps(recorded.value(key)), json.dumps(project.value(key))
        if before == now:
            continue
        has_moved = key == "model" and Path(job.model).is_absolute() and not Path(job.model).exists()
        if key == "train.epochs" and project.settings.train.steps:
            findings.append(
                Finding.at("warning", project.where(key), "has no effect unless train.steps is null")
            )
        elif (
            key in keys_with(MAY_CHANGE_ON_RESUME)
            or has_moved
            or (fork and key in keys_with(MAY_CHANGE_IN_FORK))
        ):
            findings.append(Finding.at("note", project.where(key), f"was {before}, and is now {now}"))
        else:
            breaking[key] = f"{project.where(key)} was {before}, and is now {now}"
    return findings, breaking


def continuing(project: Project, job: Job, fork: bool, has_checkpoint: bool) -> tuple[Project, list[Finding]]:
    """Refuses a change under which the run would not be a continuation of itself."""
    findings, breaking = differences(project, job, fork)
    if not has_checkpoint:
        return project, [*findings, *(Finding("note", "", change) for change in breaking.values())]
    if breaking:
        can_fork = all(key in keys_with(MAY_CHANGE_IN_FORK) for key in breaking)
        other_way = "Or give a new --name, which forks the run." if can_fork else "Or start a new run."
        raise WorkbenchError(
            "\n  ".join(["the run cannot go on with these changes", *breaking.values()]),
            fix=f"Put each back, in {FILE_NAME} or with --set. {other_way}",
        )
    return pinned(project, job), findings
