"""Notices that a node makes no progress, and asks its ranks where they are.

DeepSpeed's process group would wait half an hour in silence.
"""

import signal
import time
from contextlib import suppress

import psutil

from workbench.runs.layout import Attempt

LEAST_SECONDS, DISK_SECONDS, PAUSE_FACTOR = 30.0, 600.0, 10
FRAMES_SHOWN = 6


class StallWatch:
    def __init__(self, attempt: Attempt, node: int, seconds: float | str) -> None:
        self.attempt, self.node, self.seconds = attempt, node, seconds
        self.report: str | None = None
        self._stamp: int | None = None
        self._since = time.monotonic()
        self._longest_pause: float | None = None
        self._is_on_disk = True  # loading or saving, whose length the steps' pace does not foretell

    def _limit(self) -> float:
        if not isinstance(self.seconds, str):
            return max(self.seconds, DISK_SECONDS) if self._is_on_disk else self.seconds
        if self._is_on_disk or self._longest_pause is None:
            return DISK_SECONDS
        return max(LEAST_SECONDS, PAUSE_FACTOR * self._longest_pause)

    def check(self, pids: dict[int, int]) -> None:
        status, now = None, time.monotonic()
        with suppress(OSError):  # trouble with the disk may be the stall, and must not end the run
            status = self.attempt.progress(self.node).stat()
        if status and status.st_mtime_ns != self._stamp:
            if not self._is_on_disk:
                self._longest_pause = max(self._longest_pause or 0, now - self._since)
            self._stamp, self._is_on_disk = status.st_mtime_ns, status.st_size > 0
            self._since, self.report = now, None
        elif not self.report and now - self._since > self._limit():
            places = [f"rank {rank} {place}" for rank, place in self._places(pids).items()]
            self.report = "\n".join(
                [f"node {self.node} has made no progress for over {self._limit():.0f} s", *places]
            )

    def _places(self, pids: dict[int, int]) -> dict[int, str]:
        places = {}
        for rank, pid in pids.items():
            with suppress(psutil.Error, OSError):
                self.attempt.stack(rank).write_bytes(b"")
                process = psutil.Process(pid)
                if process.status() == psutil.STATUS_STOPPED:
                    places[rank] = f"is suspended; `kill -CONT {pid}` wakes it"
                else:
                    process.send_signal(signal.SIGUSR2)
        time.sleep(0.5)
        for rank in pids.keys() - places.keys():
            stack, frames = self.attempt.stack(rank), []
            with suppress(OSError):
                # faulthandler prints the main thread last, and its innermost call first.
                frames = stack.read_text(errors="replace").strip().rpartition("\n\n")[2].splitlines()[1:]
            places[rank] = (
                "\n".join([f"is at (all of it: {stack}):", *frames[:FRAMES_SHOWN]])
                if frames
                else "does not answer"
            )
        return dict(sorted(places.items()))
