"""Starts each stage of a pipeline once the one before it has finished. Each node has one.

Like a supervisor it has a session of its own, and stays small: a child prepares each stage's data.
"""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.launch.cluster import Cluster
from workbench.launch.pipeline import POLL_SECONDS, Pipeline
from workbench.launch.ranks import PYTHON_MODULE
from workbench.launch.review import begin_stage, draft_stage, naming
from workbench.launch.start import launch
from workbench.models.lazy_transformers import forgo_torch
from workbench.runs.layout import Attempt, read_json
from workbench.runs.liveness import BEAT_SECONDS, Heartbeat
from workbench.runs.outcome import Outcome, exit_outcome
from workbench.runs.reader import RunReader
from workbench.runs.requests import stop_on_signals


class Conductor:
    def __init__(self, folder: Attempt, node: int) -> None:
        root = folder.path.parents[2]
        self.pipeline = read_json(folder.job, lambda values: Pipeline.from_values(root, values))
        self.cluster = Cluster(self.pipeline.cluster["nodes"], node, self.pipeline.cluster["endpoint"])
        self.folder, self.node, self._next_beat = folder, node, 0.0

    def run(self) -> None:
        stop_on_signals(self.folder)
        self._pause()
        outcome = self._conduct()
        if self.node == 0 and not self.folder.outcome.exists():
            outcome.write(self.folder.outcome)

    def _conduct(self) -> Outcome:
        for index, stage in enumerate(self.pipeline.todo):
            if index and self._is_stopping():
                return Outcome("stopped")
            if index and (failure := self._join(stage) if self.node else self._begin(stage)):
                return failure
            reader = RunReader(self.pipeline.run(stage))
            self._wait_for(reader)
            if reader.status != "finished":
                return Outcome(reader.status)
            if reader.attempt.request("stop").exists():  # it came during the last step
                self.folder.request("stop").touch()
        return Outcome("finished")

    def _is_stopping(self) -> bool:
        return self.folder.request("stop").exists()

    def _pause(self) -> None:
        if time.monotonic() >= self._next_beat:
            with suppress(OSError):
                Heartbeat.now(self.folder).write(self.folder, self.node)
            self._next_beat = time.monotonic() + BEAT_SECONDS
        time.sleep(POLL_SECONDS)

    def _wait_for(self, reader: RunReader) -> None:
        # A finished stage's workers still hold their GPUs' memory until they are gone.
        while reader.is_live or (reader.status == "finished" and reader.pids):
            self._pause()
            with suppress(OSError):  # a moment's trouble with the disk must not end a pipeline
                for what in ("stop", "kill"):
                    if self.folder.request(what).exists():
                        reader.attempt.request(what).touch()
                reader.poll()

    def _begin(self, stage: str) -> Outcome | None:
        child = subprocess.Popen([*PYTHON_MODULE, __spec__.name, str(self.folder.path), "0", stage])
        while child.poll() is None and not self._is_stopping():
            self._pause()
        child.send_signal(signal.SIGINT)
        while child.poll() is None:
            self._pause()
        if self.pipeline.attempt(stage):
            return None
        if self._is_stopping():
            return Outcome("stopped")
        return exit_outcome(f"the start of stage {stage}", child.returncode, self.folder.node_log(0))

    def begin_here(self, stage: str) -> None:
        try:
            with naming(stage):
                draft = draft_stage(self.pipeline, self.pipeline.project(stage), self.cluster, None)
                launch(begin_stage(self.pipeline, draft), 0)
        except WorkbenchError as error:
            print(error, error.fix, sep="\n")
            Outcome("failed", str(error), error.fix).write(self.folder.outcome)

    def _join(self, stage: str) -> Outcome | None:
        run = self.pipeline.run(stage)
        while not (attempt := self.cluster.find_attempt(run.path.parent, [run.name])):
            if outcome := self.pipeline.outcome():
                return outcome
            self._pause()
        launch(attempt, self.node)
        return None


if __name__ == "__main__":
    conductor = Conductor(Attempt(Path(sys.argv[1])), int(sys.argv[2]))
    forgo_torch()
    if sys.argv[3:]:
        with suppress(KeyboardInterrupt):  # the pipeline was stopped
            conductor.begin_here(sys.argv[3])
    else:
        conductor.run()
