"""Decide what a launch is: a new run, a resume of a run in its own folder, or a fork into a new one."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Self

from workbench.config.project import Override, Project, file_settings
from workbench.config.root import find_root
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.launch.resume.settings import accept_changes, resumed_project
from workbench.runs.job import SettingsDump
from workbench.runs.layout import Run, read_json
from workbench.runs.reader import RunReader
from workbench.runs.sweeps import TrialRecord


class LaunchKind(Enum):
    """Where a launch's attempt goes, and what it starts from."""

    NEW = auto()
    """A new run, from step 1."""
    RESUME = auto()
    """Another attempt in an earlier run's folder, from its newest intact checkpoint."""
    FORK = auto()
    """A new run, from a copy of an earlier run's newest intact checkpoint."""


@dataclass(frozen=True)
class LaunchSpec:
    """What is to be launched. Given only a project and a name, it is a new run."""

    project: Project
    """The settings to train with."""
    name: str | None
    """The run that gets the attempt. None gives a new run the first free name."""
    kind: LaunchKind = LaunchKind.NEW
    earlier: RunReader | None = None
    """The run that is resumed or forked."""
    changes: Sequence[Finding] = ()
    """The accepted differences from the earlier run's settings."""
    file_settings: SettingsDump | None = None
    """What wb.yaml says without the command line, for `Job.file_settings`. None: read it from the file."""
    stand_ins: frozenset[str] = frozenset()
    """The keys whose model an earlier stage of the pipeline has yet to train. In `project` they name that
    stage's starting model instead, so a launch with any stand-ins can be checked, but not started."""
    stop_step: int | None = None
    """The step at which this attempt stops, if that is before the run's last."""
    trial: TrialRecord | None = None
    """The sweep that a new run is a trial of."""
    masked_examples: Sequence[int] = ()
    """For a new run, as `Job.masked_examples`. A resume or a fork keeps those of the earlier run."""

    @classmethod
    def decide(
        cls,
        project: Project,
        name: str | None,
        earlier: RunReader | None = None,
        *,
        file_settings: SettingsDump | None = None,
        edits: Sequence[Finding] = (),
    ) -> Self:
        """Decide the kind of a launch, and refuse the changes of settings that this kind does not allow.

        Without an `earlier` run it is a new run. With one it is a resume, unless `name` is another name than
        that run's, which makes it a fork. `edits` are findings about the edits to wb.yaml since the earlier
        launch, and are reported first.
        """
        if earlier is None:
            return cls(project, name, file_settings=file_settings)
        name = name or earlier.run.name
        kind = LaunchKind.RESUME if name == earlier.run.name else LaunchKind.FORK
        project, changes = accept_changes(
            project,
            earlier.job,
            is_fork=kind is LaunchKind.FORK,
            has_checkpoint=bool(earlier.run.checkpoints()),
        )
        return cls(project, name, kind, earlier, [*edits, *changes], file_settings)

    @classmethod
    def continuing(cls, run: Run, overrides: Sequence[Override], name: str | None) -> Self:
        """Continue `run` with its recorded settings, the edits to wb.yaml since, and the command line."""
        earlier = RunReader(run)
        if earlier.is_external:
            raise WorkbenchError(
                "another trainer wrote it, so wb can neither resume nor fork it",
                where=run.name,
                fix="Resume it with that trainer, or start a new run with its saved model as --model.",
            )
        root = project_root_of(run)
        stage = stage_of(run)
        in_file = file_settings(root, stage)
        project, edits = resumed_project(root, earlier.job, in_file, overrides, stage)
        # While wb.yaml cannot be read, the next resume goes on comparing it with the last readable version.
        last_readable = in_file.model_dump() if in_file else earlier.job.file_settings
        return cls.decide(project, name, earlier, file_settings=last_readable, edits=edits)


def stage_of(run: Run) -> str | None:
    """Return the stage of wb.yaml that the run was made from, or None if it was made from no stage."""
    return read_json(run.stage_file, str) if run.stage_file.is_file() else None


def project_root_of(run: Run) -> Path:
    """Return the folder of the project that holds the run."""
    here = find_root()
    # `runs/` may be a link to another disk, and then the folder above it is not the project.
    if here and Project(here).runs.resolve() == run.path.parent.resolve():
        return here
    return run.path.parent.parent
