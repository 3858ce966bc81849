"""Opens the folder of another trainer's run and writes its heartbeat, as wb's launcher and supervisor do."""

import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.runs.create import add_attempt, new_run, write_marker
from workbench.runs.job import Job
from workbench.runs.layout import Attempt, Run
from workbench.runs.liveness import BEAT_SECONDS, LOST_SECONDS, Heartbeat
from workbench.runs.reader import RunReader
from workbench.runs.system import SystemLog

STALL_SECONDS = 600.0
"""A run that shows no progress for this long is reported as stalled."""
POLL_SECONDS = 0.5


def _move_aside(run: Run) -> None:
    """Move the run to NAME-earlier-N, so that a script that is run again neither fails nor loses a curve."""
    with new_run(run.path.parent, None, f"{run.name}-earlier") as earlier:
        pass  # only the numbered folder is wanted
    (run.path / "attempts").rename(earlier.path / "attempts")
    run.marker.replace(earlier.marker)
    warnings.warn(f"{run.path} held an earlier run, which is now {earlier.path}", stacklevel=1)


def _wait_for_other_host(reader: RunReader) -> None:
    """If the run seems to be alive on another host, wait as long as its heartbeat needs to go stale.

    A job that was pre-empted there is dead, but from this host only the age of its heartbeat can show that.
    """
    deadline = time.monotonic() + LOST_SECONDS
    while reader.is_live and not Heartbeat.read(reader.attempt, 0).is_local and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
        reader.poll()


def start_attempt(folder: Path, job: Job) -> Attempt:
    """Start a new run in `folder` or, if the job has a `start_step`, continue the run that is there."""
    run = Run(folder)
    if run.marker.exists():
        reader = RunReader(run)
        _wait_for_other_host(reader)
        if reader.is_live:
            raise WorkbenchError("holds a run that is still going", where=folder, fix="Give another folder.")
        if not reader.is_external:
            raise WorkbenchError("holds a run that `wb train` made", where=folder, fix="Give another folder.")
        if reader.metrics and not job.start_step:
            _move_aside(run)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        last_number = max((attempt.number for attempt in run.attempts()), default=0)
        attempt = add_attempt(run, last_number + 1, job)
        if not run.marker.exists():
            write_marker(run)
    except OSError as error:
        raise WorkbenchError(f"cannot hold a run: {error.strerror}", where=folder) from None
    return attempt


class HeartbeatThread(threading.Thread):
    """Writes the run's heartbeat and the system's load, from inside the trainer's first process."""

    def __init__(self, attempt: Attempt, pids: dict[int, int], on_poll: Callable[[], None]) -> None:
        """`pids` has the process of each rank on this host. `on_poll` is called every `POLL_SECONDS`."""
        super().__init__(daemon=True)
        self.last_progress = time.monotonic()
        """When the trainer last did something. `ExternalRunWriter.mark_progress` keeps it up to date."""
        self._attempt = attempt
        self._pids = pids
        self._on_poll = on_poll
        self._system_log = SystemLog(attempt, 0, lambda: pids)
        self.ended = self._system_log.ended
        """Set this event to end the thread and the log of the load."""

    def start(self) -> None:
        self._beat()  # in the caller's thread, so that the run has its pids before it has a step
        super().start()

    def _beat(self) -> None:
        is_stalled = time.monotonic() - self.last_progress > STALL_SECONDS
        stall = f"no progress for over {STALL_SECONDS:.0f} s" if is_stalled else None
        with suppress(OSError):
            Heartbeat.now(self._attempt, self._pids.values(), stall).write(self._attempt, 0)

    def run(self) -> None:
        self._system_log.start()
        next_beat = time.monotonic() + BEAT_SECONDS
        while not self.ended.is_set():
            now = time.monotonic()
            if now >= next_beat:
                self._beat()
                next_beat = now + BEAT_SECONDS
            self._on_poll()
            self.ended.wait(POLL_SECONDS)
