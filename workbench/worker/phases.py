"""Times the phases of a step, such as forward, backward and optimizer.

On a GPU the times come from CUDA events that are read once the step is over, so timing never makes it wait.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch


class Phases:
    """A stopwatch that books all time to the phase that was begun last."""

    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        self._marks: list[tuple[str, Any]] = []

    def begin(self, name: str) -> None:
        """Start the phase `name`, which ends the one before it."""
        if self._is_cuda:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._marks.append((name, event))
        else:
            self._marks.append((name, time.perf_counter()))

    @contextmanager
    def interrupted_by(self, name: str) -> Iterator[None]:
        """Book the time in this context to `name`, and then go back to the current phase."""
        interrupted, _ = self._marks[-1]
        self.begin(name)
        yield
        self.begin(interrupted)

    def end(self) -> dict[str, float]:
        """Return the seconds spent in each phase since the last call."""
        self.begin("")
        marks, self._marks = self._marks, []
        if self._is_cuda:
            marks[-1][1].synchronize()
        seconds: dict[str, float] = defaultdict(float)
        for (name, start), (_, stop) in pairwise(marks):
            if self._is_cuda:
                seconds[name] += start.elapsed_time(stop) / 1000
            else:
                seconds[name] += stop - start
        return {name: round(value, 6) for name, value in seconds.items()}
