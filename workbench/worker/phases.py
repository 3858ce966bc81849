"""Where a step's time goes. On a GPU it is read from events afterwards, so that the step never waits."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch


class Phases:
    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        self._marks: list[tuple[str, Any]] = []

    def begin(self, name: str) -> None:
        """It lasts until the next begins."""
        if self._is_cuda:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._marks.append((name, event))
        else:
            self._marks.append((name, time.perf_counter()))

    @contextmanager
    def aside(self, name: str) -> Iterator[None]:
        interrupted, _ = self._marks[-1]
        self.begin(name)
        yield
        self.begin(interrupted)

    def end(self) -> dict[str, float]:
        """The seconds in each since the last call."""
        self.begin("")
        marks, self._marks = self._marks, []
        if self._is_cuda:
            marks[-1][1].synchronize()
        seconds: dict[str, float] = defaultdict(float)
        for (name, start), (_, stop) in pairwise(marks):
            seconds[name] += start.elapsed_time(stop) / 1000 if self._is_cuda else stop - start
        return {name: round(value, 6) for name, value in seconds.items()}
