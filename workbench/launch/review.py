"""Before any stage starts: which have finished, whether they still hold, and whether the rest can run."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from workbench.config.project import FILE_NAME, Project, build
from workbench.data.encoding import Progress
from workbench.errors import WorkbenchError, nearest
from workbench.findings import Finding, Level
from workbench.launch import resume
from workbench.launch.changes import continuing, differences, pinned
from workbench.launch.cluster import Cluster
from workbench.launch.comparing import compare, edited_files
from workbench.launch.draft import Draft, make_draft
from workbench.launch.pipeline import Pipeline
from workbench.launch.start import stage_of, write_run
from workbench.models.recorded import recorded_model
from workbench.objectives import OBJECTIVES
from workbench.runs.create import check_name
from workbench.runs.layout import Attempt, lookup_run
from workbench.runs.reader import RunReader


@contextmanager
def naming(stage: str) -> Iterator[None]:
    try:
        yield
    except WorkbenchError as error:
        where = ": ".join(filter(None, [f"stage {stage}", error.where]))
        raise WorkbenchError(error.message, where=where, fix=error.fix, exit_code=error.exit_code) from None


def draft_stage(pipeline: Pipeline, project: Project, cluster: Cluster, progress: Progress | None) -> Draft:
    stage = str(project.stage)
    reader, model, changes = pipeline.reader(stage), None, list[Finding]()
    if reader:
        resume.refuse_if_live(reader, cluster)
        project, changes = continuing(project, reader.job, False, bool(reader.run.checkpoints()))
        model = recorded_model(reader.job, project)
    else:
        check_name(project.runs, pipeline.runs[stage])
    draft = make_draft(project, cluster, model, progress, reader.run if reader else None)
    draft.findings += changes
    try:  # what a later fork of this run compares wb.yaml with
        in_file = build(pipeline.root, pipeline.document, stage=stage)
    except WorkbenchError:
        in_file = project
    draft.job = replace(draft.job, file_settings=in_file.settings.model_dump())
    return draft


def _sliced_rows(draft: Draft) -> list[int]:
    return [store.facts["rows"] for store in draft.dataset.stores if "slice" in draft.dataset.manifest]


def begin_stage(pipeline: Pipeline, draft: Draft) -> Attempt:
    stage = str(draft.project.stage)
    if _sliced_rows(draft) != pipeline.rows[stage]:
        raise WorkbenchError(
            "has gained or lost rows since the launch, so this slice would overlap the earlier stages'",
            where=draft.project.where("data.train"),
            fix="Put back the files that the pipeline began with, and run it again.",
        )
    reader = pipeline.reader(stage)
    return resume.resume(reader, draft) if reader else write_run(draft, pipeline.runs[stage])


class Review:
    def __init__(self, asked: Pipeline, cluster: Cluster, progress: Progress | None = None) -> None:
        asked.refuse_if_live(cluster)
        self.pipeline = replace(asked, runs=dict(asked.runs), todo={}, rows={})
        self.drafts: dict[str, Draft] = {}
        """Of the stages to train. Only the first can be begun, since the others may hold stand-ins."""
        self.findings: list[Finding] = []
        self._cluster, self._progress = cluster, progress
        for stage in list(asked.runs)[: list(asked.runs).index(asked.scope[-1]) + 1]:
            with naming(stage):
                if self._needs_training(stage):
                    self._check(stage)

    def _tell(self, level: Level, stage: str, message: str) -> None:
        self.findings.append(Finding(level, f"stage {stage}", message))

    def _needs_training(self, stage: str) -> bool:
        pipeline = self.pipeline
        reader, name, own = pipeline.reader(stage), pipeline.runs[stage], pipeline.own_run(stage)
        if reader and stage_of(reader.run) != stage:
            check_name(reader.run.path.parent, name)  # another run has the name
        finished = reader is not None and reader.status == "finished"
        changes = self._changes(stage, reader) if reader and (finished or reader.run.checkpoints()) else []
        listed = "".join(f"\n  {change}" for change in changes)
        if stage not in pipeline.scope:
            if finished and changes:
                self._tell("warning", stage, f"{name} is left as it is, though since then{listed}")
            return False
        if finished and not changes:
            self._tell("note", stage, f"finished as {name}, so it is skipped")
            return False
        if name != own:
            if changes:
                self._tell("note", stage, f"is trained anew, since after {name}{listed}")
            pipeline.runs[stage] = own
        elif changes:
            raise WorkbenchError(
                f"{name} {'has finished' if finished else 'is under way'}, but since then{listed}",
                fix=f"Put each back, in {FILE_NAME} or with --set. A new --name trains every stage "
                f"anew; add `--resume {pipeline.name}` to keep the finished stages that have not changed.",
            )
        return True

    def _changes(self, stage: str, reader: RunReader) -> list[str]:
        """What keeps the run from being the one that would be trained now."""
        pipeline, job = self.pipeline, reader.job
        project = pinned(pipeline.project(stage), job)
        harmless, breaking = differences(project, job)
        changes = list(breaking.values())
        began = reader.metrics[0]["time"] if reader.metrics else reader.created
        for earlier in dict.fromkeys(pipeline.written(stage).links(pipeline.runs).values()):
            source = pipeline.reader(earlier)
            if earlier in pipeline.todo or (source and source.created > began):
                changes.append(f"stage {earlier}, which it uses, is not the run that it was")
        if changes:
            return changes
        try:
            model = recorded_model(job, project)
            draft = make_draft(project, self._cluster, model, self._progress, reader.run)
        except WorkbenchError as error:  # a finished stage needs its files no more
            if reader.status == "finished":
                self._tell("warning", stage, f"cannot be compared with what it was trained on: {error}")
            return []
        try:
            compare(job, reader.run, draft)
        except WorkbenchError as error:
            return [f"{error.where}: what it holds or names has changed"]
        if reader.status == "finished":
            harmless += edited_files(job, draft.job)
            self.findings += [replace(each, where=f"stage {stage}: {each.where}") for each in harmless]
        return []

    def _check(self, stage: str) -> None:
        pipeline = self.pipeline
        project, stand_ins = pipeline.project(stage), dict[str, Any]()
        for key, earlier in pipeline.written(stage).links(pipeline.runs).items():
            if earlier in self.drafts and key == "model":  # training changes no shape and no tokenizer
                stand_ins[key] = self.drafts[earlier].project.settings.model
            elif earlier in self.drafts:  # any reward will do to check the rest
                rewards = f"{project.settings.objective}.rewards"
                stand_ins |= {key: None, rewards: project.value(rewards) or [{"pattern": "."}]}
            elif not pipeline.run(earlier).model.is_dir():
                raise WorkbenchError(
                    f"stage {earlier} has not finished as {pipeline.runs[earlier]}",
                    where=project.where(key),
                    fix=f"Train it first, or name another run with --set {key}=run:NAME.",
                )
        self._refuse_misspelt_links(project)
        self._warn_of_cut_links(project)
        self.drafts[stage] = draft_stage(pipeline, project.changed(stand_ins), self._cluster, self._progress)
        pipeline.rows[stage] = _sliced_rows(self.drafts[stage])
        reader = pipeline.reader(stage)
        pipeline.todo[stage] = reader.attempt.number + 1 if reader else 1

    def _refuse_misspelt_links(self, project: Project) -> None:
        for key in ["model", *(key for spec in OBJECTIVES.values() for key in spec.model_keys)]:
            name = str(self.pipeline.written(str(project.stage)).value(key))
            reference = name.removeprefix("run:")
            match = nearest(reference, self.pipeline.runs) if name != reference else None
            if match not in (None, reference) and not lookup_run(reference, project.runs):
                message = f"no stage or run {reference!r}"
                raise WorkbenchError(message, where=project.where(key), fix=f"Did you mean run:{match}?")

    def _warn_of_cut_links(self, project: Project) -> None:
        """`--model` beats every stage's own, which is seldom what is meant."""
        pipeline, stage = self.pipeline, str(project.stage)
        own = [override for override in pipeline.overrides[stage] if override.key[0] == "stages"]
        with suppress(WorkbenchError):
            links = build(pipeline.root, pipeline.document, own, stage).links(pipeline.runs)
            kept = pipeline.written(stage).links(pipeline.runs)
            if len(pipeline.scope) > 1 and "model" in links and "model" not in kept:
                first = next(iter(pipeline.runs))
                message = (
                    f"starts from {project.settings.model}, not from stage {links['model']}, since the "
                    f"command line beats every stage. `--set stages.{first}.model=M` changes only the first"
                )
                self._tell("warning", stage, message)
