"""A run's metrics as arrays. They are extended as it goes on."""

from collections.abc import Callable
from contextlib import suppress
from operator import itemgetter
from typing import Any

import numpy as np

from workbench.runs.reader import RunReader

Column = tuple[np.ndarray, np.ndarray]
"""Indices into the reader's metrics, and the values there. A missing value is not a NaN."""

_NUMBERS = {int, float, bool}
_BLOCK = 512


def _extract(entries: list[dict[str, Any]], name: str, start: int) -> Column:
    with suppress(KeyError, TypeError, ValueError):  # most metrics are a number at every step
        return np.arange(len(entries)) + start, np.fromiter(map(itemgetter(name), entries), float)
    kept = [index for index, entry in enumerate(entries) if name in entry and type(entry[name]) in _NUMBERS]
    return np.array(kept, int) + start, np.array([entries[index][name] for index in kept], float)


class Curves:
    def __init__(self, reader: RunReader) -> None:
        self.reader = reader
        self._entries: list[dict[str, Any]] | None = None
        self.version = 0
        """Grows whenever the run has recorded something."""
        self._catch_up()

    def poll(self) -> bool:
        changed = True  # if it fails, it may have read a part
        try:
            changed = self.reader.poll()
        finally:
            if changed:
                self._catch_up()
        return changed

    def _catch_up(self) -> None:
        if self._entries is not self.reader.metrics:  # it was resumed
            self._entries, self._count = self.reader.metrics, 0
            self._columns: dict[str, Column] = {}
        start = max(self._count - 1, 0)  # an evaluation arrives after its step
        parts = {
            name: [(indices[: (settled := indices.searchsorted(start))], values[:settled])]
            for name, (indices, values) in self._columns.items()
        }
        # By blocks, which stay in the processor's cache for all their names.
        for first in range(start, len(self._entries), _BLOCK):
            block = self._entries[first : first + _BLOCK]
            for name in set().union(*block) - {"phases"}:
                parts.setdefault(name, []).append(_extract(block, name, first))
        for name, pieces in parts.items():
            indices, values = map(np.concatenate, zip(*pieces, strict=True))
            self._columns[name] = indices, values
        self.names = {name for name, (indices, _) in self._columns.items() if len(indices)}
        if {"tokens", "seconds"} <= self.names:
            self.names.add("speed")
        self._count, self._derived = len(self._entries), dict[object, Any]()
        self.version += 1

    def derived(self, key: object, make: Callable[[], Any]) -> Any:
        """What `make` returns, kept until the run records more."""
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

    def column(self, name: str) -> Column:
        if name not in self.names:
            return np.empty(0, int), np.empty(0)
        return self.derived(name, self._speed) if name == "speed" else self._columns[name]

    def _filled(self, name: str) -> np.ndarray:
        """A value for every entry: 0 where it has none."""
        indices, values = self.column(name)
        filled = np.zeros(self._count)
        filled[indices] = np.where(np.isfinite(values), values, 0)
        return filled

    def _speed(self) -> Column:
        tokens, seconds = self._filled("tokens"), self._filled("seconds")
        indices = np.flatnonzero((tokens > 0) & (seconds > 0))
        return indices, tokens[indices] / seconds[indices]

    def values(self, name: str) -> np.ndarray:
        return self.column(name)[1]

    @property
    def steps(self) -> np.ndarray:
        return self.values("step")

    def steps_of(self, name: str) -> np.ndarray:
        return self.steps[self.column(name)[0]]

    def last(self, name: str) -> float | None:
        values = self.values(name)
        return float(values[-1]) if len(values) else None

    def index_of(self, step: float) -> int:
        """The entry of this step, or else of the next one that there is, or the last."""
        return min(int(np.searchsorted(self.steps, step)), self._count - 1)

    def axis(self, name: str) -> np.ndarray:
        """Each entry's step, the tokens up to it, or the time up to it."""
        if name == "steps":
            return self.steps
        return self.derived(name, self._clock if name == "time" else self._tokens)

    def _tokens(self) -> np.ndarray:
        """Where steps are missing, a record's tokens are the mean over them."""
        tokens, indices = self._filled("tokens"), self.column("tokens")[0]
        tokens[indices] *= np.diff(self.steps[indices], prepend=0)
        return tokens.cumsum()

    def _clock(self) -> np.ndarray:
        """Seconds by the clock, less the wait between an attempt and the next."""
        times = np.maximum.accumulate(self._filled("time"))
        passed = np.diff(times, prepend=0)
        starts = np.searchsorted(self.steps, [job.start_step for job in self.reader.jobs.values()], "right")
        restarted = np.isin(np.arange(self._count), starts) | (passed == times)
        return np.where(restarted, self._filled("seconds"), passed).cumsum()
