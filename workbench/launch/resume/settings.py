"""The settings of a resumed or forked run, and which of them may differ from those that it recorded.

Each setting says on its own field in the schema whether it may change: see `config.traits`.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from workbench.config.document import Document
from workbench.config.explain import leaf_keys
from workbench.config.project import Override, Project, build
from workbench.config.root import FILE_NAME
from workbench.config.schema import Settings, keys_with
from workbench.config.scorer_settings import EvalSettings, named_rules
from workbench.config.traits import MAY_CHANGE_IN_FORK, MAY_CHANGE_ON_RESUME
from workbench.errors import WorkbenchError
from workbench.findings import Finding, Place
from workbench.models.recorded import with_recorded_reading
from workbench.runs.job import Job


def resumed_project(
    root: Path, job: Job, in_file: Settings | None, overrides: Sequence[Override], stage: str | None
) -> tuple[Project, list[Finding]]:
    """Start from the job's settings, then apply the edits to wb.yaml since its launch, then `overrides`.

    `in_file` is what wb.yaml says at present, or None if it cannot be read. An edit does not replace a value
    that the job got from its command line.
    """
    recorded = Project(root, Settings.model_validate(job.settings))
    file_then = Project(root, Settings.model_validate(job.file_settings))
    findings = []
    if in_file:
        file_now = Project(root, in_file)
    else:
        file_now = file_then
        message = "missing or wrong, so only the run's own settings count"
        findings.append(Finding("warning", FILE_NAME, message))

    edited_file = f"edited {FILE_NAME}"
    edits = []
    for key in leaf_keys():
        if key == "stages" or file_now.value(key) == file_then.value(key):
            continue
        if recorded.value(key) == file_then.value(key):
            edits.append(Override(tuple(key.split(".")), file_now.value(key), edited_file, typed=False))
        elif recorded.value(key) != file_now.value(key):
            message = f"changed, but the run keeps {json.dumps(recorded.value(key))} from its command line"
            findings.append(Finding.at("note", Place(key, edited_file), message))
    project = build(root, Document.of(job.settings, FILE_NAME), [*edits, *overrides])
    return replace(project, stage=stage), findings


def pinned(project: Project, job: Job) -> Project:
    """Give the settings that depend on the machine or the day the meaning that they had for `job`.

    Those are `dtype: auto`, a role's `run:latest`, and the date that a chat template writes. The policy's own
    `run:latest` is left to `recorded_model`.
    """
    pins = {}
    if project.settings.dtype == "auto":
        pins["dtype"] = job.plan["dtype"]
    for key, role in project.settings.named_models.items():
        located = job.model_of(role)
        if project.value(key) == "run:latest" and located:
            run_name = Path(located).parent.name  # of runs/NAME/model
            pins[key] = f"run:{run_name}"
    return with_recorded_reading(project.changed(pins), job)


def _redefining_best(before: EvalSettings, now: EvalSettings) -> set[str]:
    """Return the keys whose change would leave the best step's score incomparable with later ones."""
    rule = named_rules(before.metrics).get(before.best_by)
    if rule is None:  # it is the loss
        return set()
    if named_rules(now.metrics).get(before.best_by) == rule:
        return {"eval.max_new_tokens"}
    return {"eval.max_new_tokens", "eval.metrics"}


def outdated_score(project: Project, job: Job) -> str | None:
    """Return `eval_NAME` if a fork picks its best step by a score that `job` measured in another way."""
    before, now = Settings.model_validate(job.settings).eval, project.settings.eval
    rule = named_rules(now.metrics).get(now.best_by)
    is_same = (
        named_rules(before.metrics).get(now.best_by) == rule and before.max_new_tokens == now.max_new_tokens
    )
    return None if rule is None or is_same else f"eval_{now.best_by}"


def differences(project: Project, job: Job, is_fork: bool = False) -> tuple[list[Finding], dict[str, str]]:
    """Compare the project's settings with the job's.

    Return a finding for each change that the run can continue with, and by key a description of each change
    that it cannot.
    """
    recorded = pinned(Project(project.root, Settings.model_validate(job.settings)), job)
    project = pinned(project, job)
    may_change = keys_with(MAY_CHANGE_ON_RESUME)
    if is_fork:
        may_change |= keys_with(MAY_CHANGE_IN_FORK)
    else:
        may_change -= _redefining_best(recorded.settings.eval, project.settings.eval)
    if Path(job.model).is_absolute() and not Path(job.model).exists():
        may_change |= {"model"}  # it has moved, and its digests will show whether it is the same

    accepted, refused = [], {}
    for key in leaf_keys():
        before, now = json.dumps(recorded.value(key)), json.dumps(project.value(key))
        if before == now:
            continue
        where = project.where(key)
        if key == "train.epochs" and project.settings.train.steps:
            accepted.append(Finding.at("warning", where, "has no effect unless train.steps is null"))
        elif key in may_change:
            accepted.append(Finding.at("note", where, f"was {before}, and is now {now}"))
        else:
            refused[key] = f"{where} was {before}, and is now {now}"
    return accepted, refused


def accept_changes(
    project: Project, job: Job, *, is_fork: bool, has_checkpoint: bool
) -> tuple[Project, list[Finding]]:
    """Return the settings to continue `job` with and a finding for each change, or refuse the changes."""
    accepted, refused = differences(project, job, is_fork)
    if not has_checkpoint:  # the run starts over, so anything may change and nothing is pinned
        return project, [*accepted, *(Finding("note", "", change) for change in refused.values())]
    if refused:
        can_fork = not differences(project, job, is_fork=True)[1]
        other_way = "Or give a new --name, which forks the run." if can_fork else "Or start a new run."
        raise WorkbenchError(
            "\n  ".join(["the run cannot go on with these changes", *refused.values()]),
            fix=f"Put each back, in {FILE_NAME} or with --set. {other_way}",
        )
    return pinned(project, job), accepted
