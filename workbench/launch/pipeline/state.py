"""One launch of wb.yaml's stages, and the folder through which other processes follow it."""

import json
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from workbench.config.document import Document
from workbench.config.project import Override, Project, build, parse_cached
from workbench.errors import WorkbenchError
from workbench.files import write_text
from workbench.launch.cluster import Cluster
from workbench.runs.job import ClusterRecord
from workbench.runs.layout import Attempt, Run, read_json_if_intact
from workbench.runs.liveness import Heartbeat
from workbench.runs.outcome import Outcome
from workbench.runs.reader import RunReader

POLL_SECONDS = 0.2
ENDING_SECONDS = 3.0
"""How long a launch waits for the previous launch's runner, which outlasts its final stage by a moment."""


@dataclass(frozen=True)
class Pipeline:
    """A launch of a project's stages.

    Every field but `root` is stored under its name, in the pipeline's folder and in Slurm scripts.
    """

    root: Path
    name: str
    text: str = ""
    """wb.yaml as it was at the launch. Later edits do not reach the stages that are still to start."""
    overrides: dict[str, list[Override]] = field(default_factory=dict)
    """The command line that each stage was last given."""
    runs: dict[str, str] = field(default_factory=dict)
    """Each stage in order, with its run's name. In a fork of a pipeline, the run may be the original's."""
    scope: list[str] = field(default_factory=list)
    """The stages that the command line asked for."""
    todo: dict[str, int] = field(default_factory=dict)
    """The stages in `scope` that have not finished, each with the number of the attempt that it will get."""
    rows: dict[str, list[int]] = field(default_factory=dict)
    """By stage, the number of rows at the launch in each data source that its `data.slice` divides. If rows
    were added or removed before the stage starts, its slice could overlap an earlier stage's."""
    cluster: ClusterRecord = field(default_factory=ClusterRecord)

    @property
    def document(self) -> Document:
        """wb.yaml as it was at the launch, parsed."""
        return parse_cached(self.text)

    @property
    def folder(self) -> Attempt:
        """The pipeline's own folder, which is laid out like an attempt's.

        It holds this record as job.json, the runner's heartbeat and log, requests to stop, and the outcome.
        """
        return Attempt(Project(self.root).runs / ".pipelines" / self.name)

    @property
    def resume_advice(self) -> str:
        """The sentence that tells the user how to continue the pipeline."""
        return f"`wb train --resume {self.name}` continues the pipeline."

    def as_written(self, stage: str) -> Project:
        """Return a stage's settings, in which a link to another stage is still `run:STAGE`."""
        return build(self.root, self.document, self.overrides[stage], stage)

    def links(self, stage: str) -> dict[str, str]:
        """Return the keys by which a stage uses another stage's model, each with that stage."""
        return self.as_written(stage).links(self.runs)

    def project(self, stage: str) -> Project:
        """Return a stage's settings, with each `run:STAGE` replaced by the name of that stage's run."""
        written = self.as_written(stage)
        links = written.links(self.runs)
        return written.changed({key: f"run:{self.runs[linked]}" for key, linked in links.items()})

    def own_run(self, stage: str) -> str:
        """Return the name of the run that this pipeline trains for a stage, when it borrows none."""
        return f"{self.name}-{stage}"

    def run(self, stage: str) -> Run:
        """Return the stage's run, which need not exist yet."""
        return Run(Project(self.root).runs / self.runs[stage])

    def reader(self, stage: str) -> RunReader | None:
        """Open the stage's run, or return None if it does not exist yet."""
        run = self.run(stage)
        return RunReader(run) if run.marker.is_file() else None

    def attempt(self, stage: str) -> Attempt | None:
        """Return the stage's attempt in this launch, or None if it has not begun."""
        run = self.run(stage)
        if not run.marker.is_file():
            return None
        return next((attempt for attempt in run.attempts() if attempt.number == self.todo[stage]), None)

    def to_json(self) -> str:
        """Serialize the pipeline without its root, so that the project can move."""
        return json.dumps({key: value for key, value in asdict(self).items() if key != "root"})

    @classmethod
    def from_values(cls, root: Path, values: dict[str, Any]) -> "Pipeline":
        """Rebuild a pipeline from the parsed output of `to_json`."""
        overrides = {
            stage: [Override(**(fields | {"key": tuple(fields["key"])})) for fields in stored]
            for stage, stored in values["overrides"].items()
        }
        return replace(cls(root, **values), overrides=overrides)

    @classmethod
    def read(cls, root: Path, name: str) -> "Pipeline | None":
        """Read the last launch of the pipeline called `name`, or return None if none is on record."""
        record = cls(root, name).folder.job
        if not record.is_file():
            return None
        return read_json_if_intact(record, lambda values: cls.from_values(root, values))

    def outcome(self) -> Outcome | None:
        """Return how the launch ended, or None while it goes on."""
        is_alive = False
        with suppress(FileNotFoundError):
            is_alive = Heartbeat.read(self.folder, 0).is_alive
        # A runner that is dead and has left no outcome was killed. The outcome is read second, or a runner
        # that ends normally between the two reads would look the same.
        if outcome := Outcome.read(self.folder.outcome):
            return outcome
        if is_alive:
            return None
        return Outcome("lost", "the process that starts each stage was killed", self.resume_advice)

    def refuse_if_live(self, cluster: Cluster) -> None:
        """Refuse to launch while the last launch under this name is still going on."""
        last = self.read(self.root, self.name)
        if last is None or cluster.is_requeue_of(last.cluster):
            return
        deadline = time.monotonic() + ENDING_SECONDS
        while not last.outcome():
            if time.monotonic() > deadline:
                begun = [stage for stage in last.todo if last.attempt(stage)]
                name = last.runs[begun[-1] if begun else next(iter(last.todo))]
                fix = (
                    f"`wb watch {name}` shows it, and `wb runs stop {name}` stops it. Or give another --name."
                )
                raise WorkbenchError("this pipeline is running", where=self.name, fix=fix)
            time.sleep(POLL_SECONDS)

    def claim(self, cluster: Cluster) -> None:
        """Record this launch in the folder. Its heartbeat names this process until a runner takes over."""
        folder = self.folder
        folder.path.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.path / "claim.lock"):
            self.refuse_if_live(cluster)
            Heartbeat.now(folder).write(folder, 0)
            for stale in (folder.outcome, folder.request("stop"), folder.request("kill")):
                stale.unlink(missing_ok=True)
            write_text(folder.job, replace(self, cluster=cluster.identity).to_json())
