"""Notice that a node makes no progress, and ask its ranks for their Python stacks.

Without this, ranks that wait for each other would say nothing until their process group times out.
"""

import signal
import time
from contextlib import suppress

import psutil

from workbench.runs.layout import Attempt

MIN_SECONDS = 30.0
"""Under `launch.stall_seconds: auto`, the shortest pause that counts as a stall."""
PAUSE_FACTOR = 10
"""Under `auto`, a stall is a pause this many times as long as the longest so far."""
DISK_SECONDS = 600.0
"""The least time allowed for loading or saving, whose length the pace of the steps does not foretell."""
FRAMES_SHOWN = 6


class StallWatch:
    """Watches the file that a node's workers rewrite whenever they get something done."""

    def __init__(self, attempt: Attempt, node: int, seconds: float | str) -> None:
        """`seconds` is the setting `launch.stall_seconds`: a number, or "auto"."""
        self.attempt = attempt
        self.node = node
        self.seconds = seconds
        self.report: str | None = None
        """During a stall, a description of where each rank is. Otherwise None."""
        self._modified: int | None = None
        self._last_progress = time.monotonic()
        self._longest_pause: float | None = None
        self._is_loading_or_saving = True

    def check(self, pids: dict[int, int]) -> None:
        """Set or clear `report`. `pids` holds the node's workers by rank."""
        now = time.monotonic()
        pause = now - self._last_progress
        status = None
        with suppress(OSError):  # trouble with the disk may be the stall, and must not end the run
            status = self.attempt.progress(self.node).stat()
        if status and status.st_mtime_ns != self._modified:
            if not self._is_loading_or_saving:
                self._longest_pause = max(self._longest_pause or 0, pause)
            self._modified = status.st_mtime_ns
            self._is_loading_or_saving = status.st_size > 0  # workers leave it empty unless they are saving
            self._last_progress = now
            self.report = None
        elif not self.report and pause > self._limit():
            lines = [f"node {self.node} has made no progress for over {self._limit():.0f} s"]
            lines += [f"rank {rank} {state}" for rank, state in self._rank_states(pids).items()]
            self.report = "\n".join(lines)

    def _limit(self) -> float:
        """Return the length in seconds beyond which the present pause is a stall."""
        if not isinstance(self.seconds, str):
            return max(self.seconds, DISK_SECONDS) if self._is_loading_or_saving else self.seconds
        if self._is_loading_or_saving or self._longest_pause is None:
            return DISK_SECONDS
        return max(MIN_SECONDS, PAUSE_FACTOR * self._longest_pause)

    def _rank_states(self, pids: dict[int, int]) -> dict[int, str]:
        """Describe what each rank is doing. On SIGUSR2 a worker writes its stacks to a file."""
        states = {}
        for rank, pid in pids.items():
            with suppress(psutil.Error, OSError):
                self.attempt.stack(rank).write_bytes(b"")
                process = psutil.Process(pid)
                if process.status() == psutil.STATUS_STOPPED:
                    states[rank] = f"is suspended; `kill -CONT {pid}` wakes it"
                else:
                    process.send_signal(signal.SIGUSR2)
        time.sleep(0.5)
        for rank in pids.keys() - states.keys():
            states[rank] = self._describe_stack(rank)
        return dict(sorted(states.items()))

    def _describe_stack(self, rank: int) -> str:
        stack = self.attempt.stack(rank)
        frames = []
        with suppress(OSError):
            # faulthandler prints the main thread last: a heading, and then its innermost call first.
            main_thread = stack.read_text(errors="replace").strip().rpartition("\n\n")[2]
            frames = main_thread.splitlines()[1:]
        if not frames:
            return "does not answer"
        return "\n".join([f"is at (all of it: {stack}):", *frames[:FRAMES_SHOWN]])
