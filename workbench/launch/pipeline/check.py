"""Check a pipeline before any stage starts.

A stage that has finished is skipped, if it is still what the settings ask for. Every other stage is prepared
as it will be when its turn comes, so that an error in the last stage is not found after hours of training.

A stage is linked to an earlier one if a setting of it says `run:STAGE`. A run is borrowed if it belongs to
the earlier pipeline that `--resume` names; it is used if it still fits, and is never written to.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from workbench.config.project import Project, build
from workbench.config.root import FILE_NAME
from workbench.data.encoding import Progress
from workbench.errors import WorkbenchError, nearest
from workbench.findings import Finding, Level
from workbench.launch.adapters import check_coming_adapter
from workbench.launch.cluster import Cluster
from workbench.launch.decide import stage_of
from workbench.launch.pipeline.stage import errors_of_stage, sliced_rows, stage_spec
from workbench.launch.pipeline.state import Pipeline
from workbench.launch.prepare import PreparedLaunch, prepare_launch, resolve_inputs
from workbench.launch.resume.compare import InputsChangedError, compare_inputs, edited_files
from workbench.launch.resume.settings import differences, pinned
from workbench.objectives import OBJECTIVES
from workbench.runs.create import check_name
from workbench.runs.layout import lookup_run
from workbench.runs.reader import RunReader


@dataclass(frozen=True)
class CheckedPipeline:
    """A pipeline whose stages have all been found fit to skip or to train."""

    pipeline: Pipeline
    """The pipeline that was asked for, completed with each stage's run (`runs`), the number of the attempt
    that each unfinished stage will get (`todo`), and the sizes of the sliced data sources (`rows`)."""
    launches: dict[str, PreparedLaunch]
    """The stages to train, in order. Only the first launch can be started. A later one may name an earlier
    stage's starting model, as a stand-in for the model that this earlier stage has yet to train."""
    findings: list[Finding]
    """What there is to say of the pipeline, apart from each launch's own findings."""

    @property
    def first(self) -> tuple[str, PreparedLaunch]:
        """The first stage to train, and its launch."""
        return next(iter(self.launches.items()))


def check_pipeline(
    asked: Pipeline,
    cluster: Cluster,
    progress: Progress | None = None,
    say: Callable[[str], None] | None = None,
) -> CheckedPipeline:
    """Check every stage up to the last one asked for. `progress` and `say` are as for `prepare_launch`."""
    asked.refuse_if_live(cluster)
    checker = _Checker(asked, cluster, progress, say)
    for stage in asked.runs:
        with errors_of_stage(stage):
            checker.check(stage)
        if stage == asked.scope[-1]:
            break
    return CheckedPipeline(checker.pipeline, checker.launches, checker.findings)


def _listed(changes: list[str]) -> str:
    return "".join(f"\n  {change}" for change in changes)


def _describe(error: InputsChangedError) -> str:
    return f"{error.where}: what it holds or names has changed"


class _Checker:
    """Goes through the stages in order, since what becomes of each depends on those before it."""

    def __init__(
        self, asked: Pipeline, cluster: Cluster, progress: Progress | None, say: Callable[[str], None] | None
    ) -> None:
        self.pipeline = replace(asked, runs=dict(asked.runs), todo={}, rows={})
        self.launches: dict[str, PreparedLaunch] = {}
        self.findings: list[Finding] = []
        self._cluster = cluster
        self._progress = progress
        self._say = say

    def check(self, stage: str) -> None:
        """Skip the stage, prepare it, or raise the reason why the pipeline cannot start."""
        pipeline = self.pipeline
        reader = pipeline.reader(stage)
        name = pipeline.runs[stage]
        if reader and stage_of(reader.run) != stage:
            check_name(reader.run.path.parent, name)  # raises, as an unrelated run has taken the name
        is_finished = reader is not None and reader.status == "finished"

        if stage not in pipeline.scope:  # the command line did not ask for it
            if reader and is_finished and (changes := self._changes(stage, reader)):
                self._tell("warning", stage, f"{name} is left as it is, though since then{_listed(changes)}")
            return

        is_borrowed = name != pipeline.own_run(stage)
        changes = []
        if reader and (is_finished or reader.run.checkpoints()):
            if is_finished or is_borrowed:
                changes = self._changes(stage, reader)
            else:  # it will be resumed, and `_prepare` then compares its data and models
                changes = self._changed_settings(stage, reader)
        if is_finished and not changes:
            self._tell("note", stage, f"finished as {name}, so it is skipped")
            return
        if is_borrowed:  # another pipeline's run is never written to
            if changes:
                self._tell(
                    "note",
                    stage,
                    f"is trained anew, because this has changed since {name}:{_listed(changes)}",
                )
            pipeline.runs[stage] = pipeline.own_run(stage)
        elif changes:
            raise self._changed_error(f"{name} {'has finished' if is_finished else 'is under way'}", changes)
        try:
            self._prepare(stage)
        except InputsChangedError as error:
            raise self._changed_error(f"{name} is under way", [_describe(error)]) from None

    def _tell(self, level: Level, stage: str, message: str) -> None:
        self.findings.append(Finding(level, f"stage {stage}", message))

    def _changed_error(self, state: str, changes: list[str]) -> WorkbenchError:
        return WorkbenchError(
            f"{state}, but since then{_listed(changes)}",
            fix=f"Put each back, in {FILE_NAME} or with --set. A new --name trains every stage "
            f"anew; add `--resume {self.pipeline.name}` to keep the finished stages that have not changed.",
        )

    def _changes(self, stage: str, reader: RunReader) -> list[str]:
        """List what keeps an existing run from being the one that the stage would train."""
        return self._changed_settings(stage, reader) or self._changed_inputs(stage, reader)

    def _changed_settings(self, stage: str, reader: RunReader) -> list[str]:
        """List the settings that a resume would refuse, and each linked stage that is or was retrained."""
        pipeline = self.pipeline
        _, refused = differences(pipeline.project(stage), reader.job)
        changes = list(refused.values())
        began = reader.metrics[0]["time"] if reader.metrics else reader.created
        for linked in dict.fromkeys(pipeline.links(stage).values()):
            linked_reader = pipeline.reader(linked)
            if linked in pipeline.todo or (linked_reader and linked_reader.created > began):
                changes.append(
                    f"stage {linked}, whose model this stage uses, has been or will be trained again"
                )
        return changes

    def _changed_inputs(self, stage: str, reader: RunReader) -> list[str]:
        """Compare the content of the data and the models, for a run that will not be resumed."""
        project = pinned(self.pipeline.project(stage), reader.job)
        is_finished = reader.status == "finished"
        try:
            spec = stage_spec(self.pipeline, project)
            inputs = resolve_inputs(spec, self._cluster, self._progress, will_train=False)
        except WorkbenchError as error:
            # A finished stage no longer needs its files. An unfinished one is prepared next, and that raises
            # this error again.
            if is_finished:
                self._tell("warning", stage, f"cannot be compared with what it was trained on: {error}")
            return []
        try:
            compare_inputs(reader, inputs)
        except InputsChangedError as error:
            return [_describe(error)]
        if is_finished:
            for finding in [*spec.changes, *edited_files(reader.job, inputs)]:
                where = f"stage {stage}: {finding.place}"
                self.findings.append(Finding(finding.level, where, finding.message, finding.fix))
        return []

    def _prepare(self, stage: str) -> None:
        pipeline = self.pipeline
        project = pipeline.project(stage)
        stand_ins = self._stand_ins(stage, project)
        self._refuse_misspelt_links(stage, project)
        self._warn_if_link_is_overridden(stage, project)
        project = project.changed(stand_ins)
        if "model" in stand_ins:
            project = project.with_tokens_of(self.launches[pipeline.links(stage)["model"]].spec.project)
        spec = replace(stage_spec(pipeline, project), stand_ins=frozenset(stand_ins))
        prepared = prepare_launch(spec, self._cluster, self._progress, self._say)
        if project.settings.lora.rank and (maker := self._adapter_maker(stage)):
            self.findings += check_coming_adapter(project, maker.spec.project, maker.inputs.model)
        self.launches[stage] = prepared
        pipeline.rows[stage] = sliced_rows(prepared)
        pipeline.todo[stage] = spec.earlier.attempt.number + 1 if spec.earlier else 1

    def _adapter_maker(self, stage: str) -> PreparedLaunch | None:
        """Return the first of the LoRA stages, all still to be trained, whose adapter reaches this stage."""
        linked = self.pipeline.links(stage).get("model")
        if linked not in self.launches or not self.launches[linked].spec.project.settings.lora.rank:
            return None
        return self._adapter_maker(linked) or self.launches[linked]

    def _stand_ins(self, stage: str, project: Project) -> dict[str, str]:
        """For each key that links to a stage which is still to be trained, give that stage's starting model.

        Apart from added tokens, training changes neither a model's shape nor its tokenizer, so
        the checks come out the same.
        """
        pipeline = self.pipeline
        stand_ins = {}
        for key, linked in pipeline.links(stage).items():
            if linked in self.launches:
                stand_ins[key] = self.launches[linked].spec.project.settings.model
            elif not pipeline.run(linked).model.is_dir():
                reader = pipeline.reader(linked)
                if reader and reader.status == "finished":
                    continue  # its model/ was deleted, which locating the model reports
                raise WorkbenchError(
                    f"stage {linked} has not finished as {pipeline.runs[linked]}",
                    where=project.where(key),
                    fix=f"Train it first, or name another run with --set {key}=run:NAME.",
                )
        return stand_ins

    def _refuse_misspelt_links(self, stage: str, project: Project) -> None:
        """Refuse a `run:NAME` that is no run, but is close to the name of a stage."""
        written = self.pipeline.as_written(stage)
        model_keys = [key for spec in OBJECTIVES.values() for key in spec.model_keys]
        for key in ["model", *model_keys]:
            value = str(written.value(key))
            if not value.startswith("run:"):
                continue
            run_name = value.removeprefix("run:")
            match = nearest(run_name, self.pipeline.runs)
            if match not in (None, run_name) and not lookup_run(run_name, project.runs):
                message = f"no stage or run {run_name!r}"
                raise WorkbenchError(message, where=project.where(key), fix=f"Did you mean run:{match}?")

    def _warn_if_link_is_overridden(self, stage: str, project: Project) -> None:
        """Warn where `--model` replaces a stage's `model: run:STAGE`, which is seldom what is meant."""
        pipeline = self.pipeline
        if len(pipeline.scope) == 1 or "model" in pipeline.links(stage):
            return
        stage_overrides = [override for override in pipeline.overrides[stage] if override.key[0] == "stages"]
        with suppress(WorkbenchError):  # the file may have an error that one of the other overrides corrects
            links = build(pipeline.root, pipeline.document, stage_overrides, stage).links(pipeline.runs)
            if "model" in links:
                first = next(iter(pipeline.runs))
                message = (
                    f"starts from {project.settings.model}, not from stage {links['model']}, since the "
                    f"command line beats every stage. `--set stages.{first}.model=M` changes only the first"
                )
                self._tell("warning", stage, message)
