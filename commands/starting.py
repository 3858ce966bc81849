"""The three ways that `wb train` gets an attempt to run: a new run, a resumed one, or a fork."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from workbench.commands.common.output import err, print_findings
from workbench.commands.common.progress import preparing_data
from workbench.config.project import Override, Project, file_settings, load
from workbench.config.root import runs_folder
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.launch import resume
from workbench.launch.asking import root_of
from workbench.launch.changes import continuing, resumed_project
from workbench.launch.cluster import Cluster
from workbench.launch.draft import Draft, make_draft
from workbench.launch.start import stage_of, write_run
from workbench.models.recorded import recorded_model
from workbench.runs.create import check_name
from workbench.runs.layout import Attempt, find_run
from workbench.runs.reader import RunReader
from workbench.views import data as data_view
from workbench.views.text import literal


@dataclass(frozen=True)
class Start:
    project: Project
    name: str | None
    earlier: RunReader | None = None
    changes: Sequence[Finding] = ()
    file_settings: dict[str, Any] | None = None
    """What the next resume compares wb.yaml with."""

    @classmethod
    def of(cls, overrides: Sequence[Override], name: str | None, reference: str | None) -> "Start":
        if reference is None:
            return cls(load(overrides), name)
        earlier = RunReader(find_run(reference, runs_folder()))
        if earlier.is_external:
            raise WorkbenchError(
                "another trainer wrote it, so wb can neither resume nor fork it",
                where=earlier.run.name,
                fix="Resume it with that trainer, or start a new run with its saved model as --model.",
            )
        root, stage, job = root_of(earlier.run), stage_of(earlier.run), earlier.job
        name, in_file = name or earlier.run.name, file_settings(root, stage)
        project, edits = resumed_project(root, job, in_file, overrides, stage)
        project, changes = continuing(project, job, name != earlier.run.name, bool(earlier.run.checkpoints()))
        return cls(
            project, name, earlier, [*edits, *changes], in_file.model_dump() if in_file else job.file_settings
        )

    @property
    def in_place(self) -> RunReader | None:
        """The run, if it is to go on in its own folder."""
        return self.earlier if self.earlier and self.earlier.run.name == self.name else None

    def draft(self, cluster: Cluster) -> Draft:
        if self.in_place:
            resume.refuse_if_live(self.in_place, cluster)
        elif self.name is not None:
            check_name(self.project.runs, self.name)
        model = recorded_model(self.earlier.job, self.project) if self.earlier else None
        with preparing_data() as progress:
            draft = make_draft(
                self.project, cluster, model, progress, self.earlier.run if self.earlier else None
            )
        draft.findings += self.changes
        if self.file_settings:
            draft.job = replace(draft.job, file_settings=self.file_settings)
        return draft

    def attempt(self, cluster: Cluster) -> Attempt:
        draft = self.draft(cluster)
        if not self.earlier:
            attempt = write_run(draft, self.name)
        else:
            with err.status("Checking the checkpoint"):
                attempt = (
                    resume.resume(self.earlier, draft)
                    if self.in_place
                    else resume.fork(self.earlier, draft, str(self.name))
                )
        print_draft(draft)
        return attempt


def print_draft(draft: Draft) -> None:
    print_findings(draft.findings)
    err.print(literal(data_view.summary(draft.dataset)))
