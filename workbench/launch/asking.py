"""Which pipeline a command line means, and with which settings."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from workbench.config.links import check_links
from workbench.config.project import (
    FILE_NAME,
    Override,
    Project,
    build,
    file_settings,
    find_root,
)
from workbench.config.root import runs_folder
from workbench.errors import WorkbenchError
from workbench.files import read_settings_text
from workbench.findings import Finding
from workbench.launch.pipeline import Pipeline
from workbench.launch.start import stage_of
from workbench.runs.create import check_name
from workbench.runs.layout import Run, lookup_run

DEFAULT_NAME = "pipeline"


def root_of(run: Run) -> Path:
    here = find_root()
    is_here = here and Project(here).runs.resolve() == run.path.parent.resolve()  # runs/ may be a link
    return here if here and is_here else run.path.parent.parent


def by_name(root: Path, overrides: Sequence[Override], name: str | None, stage: str | None) -> Pipeline:
    """The stages as wb.yaml and this command line have them."""
    name = DEFAULT_NAME if name is None else name
    _check_spelling(name)
    last = Pipeline.read(root, name) or Pipeline(root, name)
    asked = replace(last, text=read_settings_text(root / FILE_NAME))
    return _completed(asked, overrides, stage, adds=False)


def by_reference(
    reference: str, overrides: Sequence[Override], name: str | None, stage: str | None
) -> tuple[Pipeline, list[Finding]] | None:
    """For --resume, which keeps the earlier command line. None if it means a run on its own."""
    run = lookup_run(reference, runs_folder())
    first = stage_of(run) if run else None
    if run is None:
        last = None if "/" in reference else Pipeline.read(runs_folder().parent, reference)
    elif first and name in (None, run.name) and run.name.endswith(f"-{first}"):
        last = Pipeline.read(root_of(run), run.name.removesuffix(f"-{first}"))
    else:
        return None
    if last is None:
        return None
    findings = []
    asked = replace(last, name=last.name if run or name is None else name)
    if all(file_settings(last.root, each) for each in ([first] if first else last.runs)):
        asked = replace(asked, text=read_settings_text(last.root / FILE_NAME))
    else:
        message = "missing, wrong or without this pipeline's stages, so its copy from the last launch counts"
        findings.append(Finding("warning", FILE_NAME, message))
    _check_spelling(asked.name)
    if first and last.scope == [first]:
        stage = stage or first
    return _completed(asked, overrides, stage, adds=True, first=first), findings


def _check_spelling(name: str) -> None:
    check_name(Path(os.devnull), name)  # where no name is taken


def _completed(
    asked: Pipeline, overrides: Sequence[Override], only: str | None, adds: bool, first: str | None = None
) -> Pipeline:
    root = asked.root
    given = [replace(override, value=override.value_from(root), typed=False) for override in overrides]
    earlier = next(iter(asked.overrides.values()), []) if adds else []  # for a stage that was added since
    build(root, asked.document, [*earlier, *given], only)
    stages = list(build(root, asked.document, [*earlier, *given]).settings.stages)
    if not stages or (first and first not in stages):
        raise WorkbenchError("lacks this pipeline's stages", where=FILE_NAME, fix="Put them back.")
    scope = [only] if only else stages[stages.index(first) if first else 0 :]
    kept = {stage: asked.overrides.get(stage, earlier) for stage in stages}
    asked = replace(
        asked,
        overrides=kept | {stage: [*(kept[stage] if adds else []), *given] for stage in scope},
        runs={stage: _run_of(asked, stage) for stage in stages},
        scope=scope,
        todo={},
    )
    check_links({stage: asked.written(stage) for stage in stages})
    return asked


def _run_of(pipeline: Pipeline, stage: str) -> str:
    own = pipeline.own_run(stage)
    return own if (Project(pipeline.root).runs / own).exists() else pipeline.runs.get(stage, own)
