"""Lets runs take turns on a machine, so that each starts only once and all meet the same noise.

Between its turns, a run's training process is stopped by a signal. A turn begins and ends just after a step,
and is timed from outside, so neither trainer's own clock is trusted.
"""

import sys
import time
from contextlib import suppress
from typing import NamedTuple, Self

import psutil
from arms import Command

POLL_SECONDS = 0.02


class Turn(NamedTuple):
    """What some steps of one run cost, in all of its processes."""

    seconds: float
    """Wall time, for each step."""
    cpu_seconds: float
    peak_mib: float
    """Resident memory."""


class PausedRun:
    """A run that has taken its first step, which warms it up, and goes on only during `take_turn`."""

    def __init__(self, command: Command) -> None:
        self.command = command
        self.highest_mib = 0.0
        """The peak of the whole run so far, its start included."""
        self._done = 0

    def __enter__(self) -> Self:
        self._process = self.command.start()
        self._family: list[psutil.Process] = [self._process]
        try:
            self._wait_for(1)
        except BaseException:
            self.__exit__()
            raise
        self._trainer = max(self._family, key=lambda member: member.memory_info().rss)
        self._trainer.suspend()
        return self

    def __exit__(self, *_: object) -> None:
        for member in self._family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        self._process.wait()

    def take_turn(self, steps: int) -> Turn:
        """Let it train this many more steps."""
        started, cpu_before = time.perf_counter(), self._cpu_seconds()
        self._trainer.resume()
        peak = self._wait_for(self._done + steps)
        self._trainer.suspend()
        return Turn((time.perf_counter() - started) / steps, (self._cpu_seconds() - cpu_before) / steps, peak)

    def finish(self) -> None:
        """Let it run to its end, where wb saves."""
        self._trainer.resume()
        while self._process.poll() is None:
            self._resident_mib()
            time.sleep(POLL_SECONDS)
        if self._process.returncode:
            sys.exit(self.command.log.read_text()[-3000:])

    def _cpu_seconds(self) -> float:
        return sum(sum(member.cpu_times()[:2]) for member in self._family)

    def _resident_mib(self) -> float:
        size = 0
        for member in self._family:
            with suppress(psutil.NoSuchProcess):
                size += member.memory_info().rss
        self.highest_mib = max(self.highest_mib, size / 2**20)
        return size / 2**20

    def _wait_for(self, step: int) -> float:
        """Wait until this step is recorded. Return the peak memory meanwhile."""
        peak = 0.0
        while len(self.command.steps()) < step:
            if self._process.poll() is not None:
                sys.exit(self.command.log.read_text()[-3000:])
            if not self._done:  # listing processes takes time from the run, so only while it starts
                self._family = [self._process, *self._process.children(recursive=True)]
            peak = max(peak, self._resident_mib())
            time.sleep(POLL_SECONDS if self._done else 5 * POLL_SECONDS)
        self._done = step
        return peak
