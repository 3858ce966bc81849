"""A launch of wb.yaml's stages: what was asked for, and the folder through which it is followed."""

import json
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from workbench.config.document import Document
from workbench.config.project import Override, Project, build, parsed
from workbench.errors import WorkbenchError
from workbench.files import write_text
from workbench.launch.cluster import Cluster
from workbench.runs.layout import Attempt, Run, read_json
from workbench.runs.liveness import Heartbeat
from workbench.runs.outcome import Outcome
from workbench.runs.reader import RunReader

POLL_SECONDS = 0.2
ENDING_SECONDS = 3.0  # a conductor outlasts its last stage by a moment


@dataclass(frozen=True)
class Pipeline:
    root: Path
    name: str
    text: str = ""
    """wb.yaml at the launch. Later edits do not reach the stages that are still to start."""
    overrides: dict[str, list[Override]] = field(default_factory=dict)
    """The command line that each stage was last given."""
    runs: dict[str, str] = field(default_factory=dict)
    """Each stage in order, with its run's name. A fork borrows runs of the pipeline that it came from."""
    scope: list[str] = field(default_factory=list)
    """The stages that were asked for."""
    todo: dict[str, int] = field(default_factory=dict)
    """Those of them that have not finished, each with the number of the attempt that it will get."""
    rows: dict[str, list[int]] = field(default_factory=dict)
    """The size of each source that a stage slices. With any other, its slice would meet the others'."""
    cluster: dict[str, Any] = field(default_factory=dict)

    @property
    def document(self) -> Document:
        return parsed(self.text)

    def written(self, stage: str) -> Project:
        """With `run:STAGE` as it is written."""
        return build(self.root, self.document, self.overrides[stage], stage)

    def project(self, stage: str) -> Project:
        written = self.written(stage)
        links = written.links(self.runs)
        return written.changed({key: f"run:{self.runs[earlier]}" for key, earlier in links.items()})

    def own_run(self, stage: str) -> str:
        return f"{self.name}-{stage}"

    def run(self, stage: str) -> Run:
        return Run(Project(self.root).runs / self.runs[stage])

    def reader(self, stage: str) -> RunReader | None:
        return RunReader(self.run(stage)) if self.run(stage).marker.is_file() else None

    def attempt(self, stage: str) -> Attempt | None:
        """The stage's attempt in this launch, once it has begun."""
        run = self.run(stage)
        attempts = run.attempts() if run.marker.is_file() else []
        return next((attempt for attempt in attempts if attempt.number == self.todo[stage]), None)

    @property
    def folder(self) -> Attempt:
        """Laid out as an attempt is: this record, the conductor's heartbeat and log, requests, an outcome."""
        return Attempt(Project(self.root).runs / ".pipelines" / self.name)

    def to_json(self) -> str:
        return json.dumps({key: value for key, value in asdict(self).items() if key != "root"})

    @classmethod
    def from_values(cls, root: Path, values: dict[str, Any]) -> "Pipeline":
        overrides = {
            stage: [Override(**(override | {"key": tuple(override["key"])})) for override in given]
            for stage, given in values["overrides"].items()
        }
        return replace(cls(root, **values), overrides=overrides)

    @classmethod
    def read(cls, root: Path, name: str) -> "Pipeline | None":
        """Its last launch, if it has had one."""
        record = cls(root, name).folder.job
        return read_json(record, lambda values: cls.from_values(root, values)) if record.is_file() else None

    def outcome(self) -> Outcome | None:
        """None while it goes on."""
        alive = False
        with suppress(FileNotFoundError):
            alive = Heartbeat.read(self.folder, 0).is_alive
        if outcome := Outcome.read(self.folder.outcome):  # read second, so that an ending is never a loss
            return outcome
        advice = f"`wb train --resume {self.name}` continues the pipeline."
        return None if alive else Outcome("lost", "the process that starts each stage was killed", advice)

    def refuse_if_live(self, cluster: Cluster) -> None:
        last = self.read(self.root, self.name)
        if last is None or cluster.is_requeue_of(last.cluster):
            return
        deadline = time.monotonic() + ENDING_SECONDS
        while not last.outcome():
            if time.monotonic() > deadline:
                begun = [stage for stage in last.todo if last.attempt(stage)] or list(last.todo)[:1]
                name = last.runs[begun[-1]]
                fix = (
                    f"`wb watch {name}` shows it, and `wb runs stop {name}` stops it. Or give another --name."
                )
                raise WorkbenchError("this pipeline is running", where=self.name, fix=fix)
            time.sleep(POLL_SECONDS)

    def claim(self, cluster: Cluster) -> None:
        """This process answers for the pipeline until a conductor takes over."""
        folder = self.folder
        folder.path.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.path / "claim.lock"):
            self.refuse_if_live(cluster)
            Heartbeat.now(folder).write(folder, 0)
            for stale in (folder.outcome, folder.request("stop"), folder.request("kill")):
                stale.unlink(missing_ok=True)
            write_text(folder.job, replace(self, cluster=cluster.identity).to_json())
