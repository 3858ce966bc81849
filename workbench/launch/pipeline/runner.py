"""The process that starts each stage of a pipeline once the stage before it has finished.

Each node has one, in a session of its own so that the pipeline outlives the terminal. It lasts as long as the
pipeline and must stay small, so a child process prepares each stage.

Arguments: the pipeline's folder and the node's number. The child gets the stage's name as a third.
"""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.launch.cluster import Cluster
from workbench.launch.pipeline.stage import create_stage_attempt, errors_of_stage, stage_spec
from workbench.launch.pipeline.state import POLL_SECONDS, Pipeline
from workbench.launch.prepare import prepare_launch
from workbench.launch.process.spawn import PYTHON_MODULE, start_detached, start_supervisor
from workbench.models.lazy_transformers import forgo_torch
from workbench.runs.layout import Attempt, read_json
from workbench.runs.liveness import BEAT_SECONDS, Heartbeat
from workbench.runs.outcome import Outcome, exit_outcome
from workbench.runs.reader import RunReader
from workbench.runs.requests import stop_on_signals

_MODULE = "workbench.launch.pipeline.runner"


def start_runner(pipeline: Pipeline, node: int) -> None:
    """Start this node's runner. Call it after `Pipeline.claim`, once the first stage has started."""
    start_detached(_MODULE, "the pipeline's runner", pipeline.folder, node, if_killed=pipeline.resume_advice)


class PipelineRunner:
    """One node's runner. On node 0 it creates each stage's attempt, and on the others it joins them."""

    def __init__(self, folder: Attempt, node: int) -> None:
        root = folder.path.parents[2]  # of ROOT/runs/.pipelines/NAME
        self.pipeline = read_json(folder.job, lambda values: Pipeline.from_values(root, values))
        self.cluster = Cluster(self.pipeline.cluster["nodes"], node, self.pipeline.cluster["endpoint"])
        self.folder = folder
        self.node = node
        self._next_beat = 0.0

    def run(self) -> None:
        """Run the stages until one does not finish, and on node 0 record the pipeline's outcome."""
        stop_on_signals(self.folder)
        self._pause()  # `wb train` waits for the first heartbeat
        outcome = self._run_stages()
        if self.node == 0 and not self.folder.outcome.exists():
            outcome.write(self.folder.outcome)

    def launch_stage(self, stage: str) -> None:
        """Prepare and start a stage in this process. If that fails, record the pipeline as failed."""
        try:
            with errors_of_stage(stage):
                spec = stage_spec(self.pipeline, self.pipeline.project(stage))
                attempt = create_stage_attempt(self.pipeline, prepare_launch(spec, self.cluster))
                start_supervisor(attempt, 0)
        except WorkbenchError as error:
            print(error, error.fix, sep="\n")  # into the pipeline's log
            Outcome("failed", str(error), error.fix).write(self.folder.outcome)

    def _run_stages(self) -> Outcome:
        for index, stage in enumerate(self.pipeline.todo):
            if index > 0:  # `wb train` has started the first
                if self._is_stopping():
                    return Outcome("stopped")
                ending = self._launch_in_child(stage) if self.node == 0 else self._join(stage)
                if ending:
                    return ending
            reader = RunReader(self.pipeline.run(stage))
            self._wait_for(reader)
            if reader.status != "finished":
                return Outcome(reader.status)
            # A stage that is asked to stop during its last step still finishes. The next must not start.
            if reader.attempt.request("stop").exists():
                self.folder.request("stop").touch()
        return Outcome("finished")

    def _is_stopping(self) -> bool:
        return self.folder.request("stop").exists()

    def _pause(self) -> None:
        """Sleep for one poll, after writing the heartbeat if it is due."""
        if time.monotonic() >= self._next_beat:
            with suppress(OSError):
                Heartbeat.now(self.folder).write(self.folder, self.node)
            self._next_beat = time.monotonic() + BEAT_SECONDS
        time.sleep(POLL_SECONDS)

    def _wait_for(self, reader: RunReader) -> None:
        """Wait until a stage has ended, and pass the pipeline's requests to stop on to it meanwhile."""
        # A finished stage's workers hold their GPUs' memory until they are gone.
        while reader.is_live or (reader.status == "finished" and reader.pids):
            self._pause()
            with suppress(OSError):  # a moment's trouble with the disk must not end a pipeline
                for request in ("stop", "kill"):
                    if self.folder.request(request).exists():
                        reader.attempt.request(request).touch()
                reader.poll()

    def _launch_in_child(self, stage: str) -> Outcome | None:
        """Have a child call `launch_stage`. Return the pipeline's outcome if the stage did not start."""
        child = subprocess.Popen([*PYTHON_MODULE, _MODULE, str(self.folder.path), "0", stage])
        while child.poll() is None and not self._is_stopping():
            self._pause()
        child.send_signal(signal.SIGINT)  # does nothing if the child has ended
        while child.poll() is None:
            self._pause()
        if self.pipeline.attempt(stage):
            return None
        if self._is_stopping():
            return Outcome("stopped")
        who = f"the start of stage {stage}"
        return exit_outcome(who, child.returncode, self.folder.node_log(0), self.pipeline.resume_advice)

    def _join(self, stage: str) -> Outcome | None:
        """Join the attempt that node 0 creates. If the pipeline ends before that, return its outcome."""
        run = self.pipeline.run(stage)
        while not (attempt := self.cluster.find_attempt(run.path.parent, [run.name])):
            if outcome := self.pipeline.outcome():
                return outcome
            self._pause()
        start_supervisor(attempt, self.node)
        return None


if __name__ == "__main__":
    runner = PipelineRunner(Attempt(Path(sys.argv[1])), int(sys.argv[2]))
    forgo_torch()
    if len(sys.argv) > 3:
        with suppress(KeyboardInterrupt):  # the pipeline was stopped
            runner.launch_stage(sys.argv[3])
    else:
        runner.run()
