"""Find the pipeline that a command line means, the stages that it asks for, and their overrides."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from workbench.config.links import check_links
from workbench.config.project import Override, Project, build, file_settings
from workbench.config.root import FILE_NAME, runs_folder
from workbench.errors import WorkbenchError
from workbench.files import read_settings_text
from workbench.findings import Finding
from workbench.launch.decide import project_root_of, stage_of
from workbench.launch.pipeline.state import Pipeline
from workbench.runs.create import check_name
from workbench.runs.layout import lookup_run

DEFAULT_NAME = "pipeline"


def named_pipeline(
    root: Path, overrides: Sequence[Override], name: str | None, only_stage: str | None
) -> Pipeline:
    """Return the pipeline for `wb train` without --resume: wb.yaml's stages under this command line."""
    if name is None:
        name = DEFAULT_NAME
    _check_spelling(name)
    last = Pipeline.read(root, name) or Pipeline(root, name)
    pipeline = replace(last, text=read_settings_text(root / FILE_NAME))
    return _with_command_line(pipeline, overrides, only_stage, keep_earlier=False)


def resumed_pipeline(
    target: str, overrides: Sequence[Override], name: str | None, only_stage: str | None
) -> tuple[Pipeline, list[Finding]] | None:
    """Return the pipeline for `--resume TARGET`, which keeps the last launch's command line.

    `target` is a pipeline's name, or the run of one of its stages, which continues it from that stage.
    Return None if it names a run to continue alone: a run that is not a stage, or one that `name` forks.
    """
    run = lookup_run(target, runs_folder())
    first_stage = None
    if run is None:
        if "/" in target:
            return None
        last = Pipeline.read(runs_folder().parent, target)
    else:
        first_stage = stage_of(run)
        if not first_stage or name not in (None, run.name) or not run.name.endswith(f"-{first_stage}"):
            return None
        last = Pipeline.read(project_root_of(run), run.name.removesuffix(f"-{first_stage}"))
    if last is None:
        return None

    pipeline = last
    if run is None and name is not None:  # a fork of the pipeline, which starts out with the same runs
        pipeline = replace(pipeline, name=name)
    findings = []
    needed = [first_stage] if first_stage else list(last.runs)
    if all(file_settings(last.root, stage) for stage in needed):
        pipeline = replace(pipeline, text=read_settings_text(last.root / FILE_NAME))
    else:
        message = "missing, wrong or without this pipeline's stages, so its copy from the last launch counts"
        findings.append(Finding("warning", FILE_NAME, message))
    _check_spelling(pipeline.name)
    if first_stage and last.scope == [first_stage]:  # it was launched alone, so it goes on alone
        only_stage = only_stage or first_stage
    pipeline = _with_command_line(pipeline, overrides, only_stage, keep_earlier=True, first_stage=first_stage)
    return pipeline, findings


def _check_spelling(name: str) -> None:
    """Refuse a pipeline's name that could not name a run."""
    # `check_name` also refuses a name that is taken, which a pipeline's may be. Nothing is taken in devnull.
    check_name(Path(os.devnull), name)


def _with_command_line(
    pipeline: Pipeline,
    overrides: Sequence[Override],
    only_stage: str | None,
    *,
    keep_earlier: bool,
    first_stage: str | None = None,
) -> Pipeline:
    """Set the pipeline's stages and scope, and give `overrides` to the stages in that scope.

    With `keep_earlier` they are added to the last launch's overrides, and otherwise they replace them.
    """
    root = pipeline.root
    # Paths become relative to the project, since later stages start from another working directory.
    given = [replace(override, value=override.value_from(root), typed=False) for override in overrides]
    # A stage that was added to wb.yaml since the last launch gets the overrides that the first stage had.
    inherited = next(iter(pipeline.overrides.values()), []) if keep_earlier else []

    build(root, pipeline.document, [*inherited, *given], only_stage)  # refuses a misspelt --stage
    stages = list(build(root, pipeline.document, [*inherited, *given]).settings.stages)
    if not stages or (first_stage and first_stage not in stages):
        raise WorkbenchError("lacks this pipeline's stages", where=FILE_NAME, fix="Put them back.")
    if only_stage:
        scope = [only_stage]
    elif first_stage:
        scope = stages[stages.index(first_stage) :]
    else:
        scope = stages

    by_stage = {stage: pipeline.overrides.get(stage, inherited) for stage in stages}
    for stage in scope:
        earlier = by_stage[stage] if keep_earlier else []
        by_stage[stage] = [*earlier, *given]
    runs = {stage: _run_name(pipeline, stage) for stage in stages}
    pipeline = replace(pipeline, overrides=by_stage, runs=runs, scope=scope, todo={})
    check_links({stage: pipeline.as_written(stage) for stage in stages})
    return pipeline


def _run_name(pipeline: Pipeline, stage: str) -> str:
    """Prefer the pipeline's own run for a stage, if it exists, to one that it has borrowed."""
    own = pipeline.own_run(stage)
    if (Project(pipeline.root).runs / own).exists():
        return own
    return pipeline.runs.get(stage, own)
