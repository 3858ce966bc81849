"""A run's folder for a trainer that wb did not launch. The trainer's process is its own supervisor."""

import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.runs.create import add_attempt, mark, new_run
from workbench.runs.job import Job
from workbench.runs.layout import Attempt, Run
from workbench.runs.liveness import BEAT_SECONDS, LOST_SECONDS, Heartbeat
from workbench.runs.reader import RunReader
from workbench.runs.system import SystemLog

STALL_SECONDS = 600.0
POLL_SECONDS = 0.5


def _set_aside(run: Run) -> None:
    """A script that is run again must neither fail nor cost the curve of the time before."""
    with new_run(run.path.parent, None, f"{run.name}-earlier") as earlier:
        pass
    (run.path / "attempts").rename(earlier.path / "attempts")
    run.marker.replace(earlier.marker)
    warnings.warn(f"{run.path} held an earlier run, which is now {earlier.path}", stacklevel=1)


def claim(folder: Path, job: Job) -> Attempt:
    """A new run, or with a `start_step` the next attempt of the one that is there."""
    run = Run(folder)
    if run.marker.exists():
        reader, deadline = RunReader(run), time.monotonic() + LOST_SECONDS
        # A job that was pre-empted on another host looks alive until its heartbeat is stale.
        while (
            reader.is_live and not Heartbeat.read(reader.attempt, 0).is_local and time.monotonic() < deadline
        ):
            time.sleep(POLL_SECONDS)
            reader.poll()
        if reader.is_live or not reader.is_external:
            what = "is still going" if reader.is_live else "`wb train` made"
            raise WorkbenchError(f"holds a run that {what}", where=folder, fix="Give another folder.")
        if reader.metrics and not job.start_step:
            _set_aside(run)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        attempt = add_attempt(run, max((known.number for known in run.attempts()), default=0) + 1, job)
        if not run.marker.exists():
            mark(run)
    except OSError as error:
        raise WorkbenchError(f"cannot hold a run: {error.strerror}", where=folder) from None
    return attempt


class Pulse(threading.Thread):
    """Writes the heartbeat and the load, and calls `check` twice a second."""

    def __init__(self, attempt: Attempt, pids: dict[int, int], check: Callable[[], None]) -> None:
        super().__init__(daemon=True)
        self.attempt, self.pids, self.check = attempt, pids, check
        self.last_progress = time.monotonic()
        self._system = SystemLog(attempt, 0, lambda: pids)
        self.ended = self._system.ended

    def start(self) -> None:
        self._beat()  # here, so that the run has its pids by the time that it has a step
        super().start()

    def _beat(self) -> None:
        is_stalled = time.monotonic() - self.last_progress > STALL_SECONDS
        stall = f"no progress for over {STALL_SECONDS:.0f} s" if is_stalled else None
        with suppress(OSError):
            Heartbeat.now(self.attempt, self.pids.values(), stall).write(self.attempt, 0)

    def run(self) -> None:
        self._system.start()
        next_beat = time.monotonic() + BEAT_SECONDS
        while not self.ended.is_set():
            if (now := time.monotonic()) >= next_beat:
                self._beat()
                next_beat = now + BEAT_SECONDS
            self.check()
            self.ended.wait(POLL_SECONDS)
