"""A run's metrics as numpy arrays, which are extended as the run goes on."""

from collections.abc import Callable
from contextlib import suppress
from operator import itemgetter
from typing import Any

import numpy as np

from workbench.runs.reader import RunReader

MetricColumn = tuple[np.ndarray, np.ndarray]
"""The indices of the entries in `RunReader.metrics` that have a metric, and its values there.

A missing value is left out, so a NaN is always one that the run recorded.
"""

_NUMBER_TYPES = {int, float, bool}
_BLOCK_ENTRIES = 512


def _extract(entries: list[dict[str, Any]], name: str, start: int) -> MetricColumn:
    """Collect one metric from `entries`, the first of which has the index `start`."""
    with suppress(KeyError, TypeError, ValueError):  # the quick way, for a number at every step
        return np.arange(len(entries)) + start, np.fromiter(map(itemgetter(name), entries), float)
    kept = [index for index, entry in enumerate(entries) if type(entry.get(name)) in _NUMBER_TYPES]
    return np.array(kept, int) + start, np.array([entries[index][name] for index in kept], float)


class Curves:
    """One array for each metric of a run. An *entry* is one step's item in `RunReader.metrics`."""

    def __init__(self, reader: RunReader) -> None:
        self.reader = reader
        self.names: set[str] = set()
        """The metrics that have a value, with `speed` (tokens a second) where that can be worked out."""
        self.version = 0
        """A counter that grows whenever the run has recorded something."""
        self._entries: list[dict[str, Any]] | None = None
        self._entry_count = 0
        self._columns: dict[str, MetricColumn] = {}
        self._cache: dict[object, Any] = {}
        self._catch_up()

    def poll(self) -> bool:
        """Read what the run has added, and return whether there was anything."""
        changed = True  # a poll that raises may have read some records first
        try:
            changed = self.reader.poll()
        finally:
            if changed:
                self._catch_up()
        return changed

    def _catch_up(self) -> None:
        """Extend the columns by the entries that the reader has gained."""
        if self._entries is not self.reader.metrics:  # the reader makes a new list when the run is resumed
            self._entries = self.reader.metrics
            self._entry_count = 0
            self._columns = {}

        # The last entry is read again, since an evaluation is added to it after its step.
        start = max(self._entry_count - 1, 0)
        pieces: dict[str, list[MetricColumn]] = {}
        for name, (indices, values) in self._columns.items():
            settled = indices.searchsorted(start)
            pieces[name] = [(indices[:settled], values[:settled])]
        # A block is small enough to stay in the processor's cache while each of its metrics is extracted.
        for first in range(start, len(self._entries), _BLOCK_ENTRIES):
            block = self._entries[first : first + _BLOCK_ENTRIES]
            for name in set().union(*block) - {"phases"}:
                pieces.setdefault(name, []).append(_extract(block, name, first))
        for name, columns in pieces.items():
            all_indices, all_values = zip(*columns, strict=True)
            self._columns[name] = np.concatenate(all_indices), np.concatenate(all_values)

        self.names = {name for name, (indices, _) in self._columns.items() if len(indices)}
        if {"tokens", "seconds"} <= self.names:
            self.names.add("speed")
        self._entry_count = len(self._entries)
        self._cache = {}
        self.version += 1

    def cached(self, key: object, compute: Callable[[], Any]) -> Any:
        """Return the result of `compute`, which is kept under `key` until the run records more."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def column(self, name: str) -> MetricColumn:
        """Return a metric's entry indices and values. Both are empty if the run has no such metric."""
        if name not in self.names:
            return np.empty(0, int), np.empty(0)
        if name == "speed":
            return self.cached(name, self._speed)
        return self._columns[name]

    def values(self, name: str) -> np.ndarray:
        """Return a metric's values in the order of their steps."""
        return self.column(name)[1]

    @property
    def steps(self) -> np.ndarray:
        """The step of each entry. Another trainer may leave steps out."""
        return self.values("step")

    def steps_of(self, name: str) -> np.ndarray:
        """Return the step of each of a metric's values."""
        return self.steps[self.column(name)[0]]

    def last(self, name: str) -> float | None:
        """Return a metric's newest value, or None if it has none."""
        values = self.values(name)
        return float(values[-1]) if len(values) else None

    def index_of(self, step: float) -> int:
        """Return the index of the first entry at or after `step`, or else of the last entry."""
        return min(int(np.searchsorted(self.steps, step)), self._entry_count - 1)

    def axis(self, name: str) -> np.ndarray:
        """Return each entry's position on an x-axis: `steps`, `tokens` so far, or `time` so far."""
        if name == "steps":
            return self.steps
        return self.cached(name, self._elapsed_seconds if name == "time" else self._tokens_so_far)

    def _dense(self, name: str) -> np.ndarray:
        """Return a metric's value for every entry, with 0 where it is missing or not finite."""
        indices, values = self.column(name)
        dense = np.zeros(self._entry_count)
        dense[indices] = np.where(np.isfinite(values), values, 0)
        return dense

    def _speed(self) -> MetricColumn:
        tokens = self._dense("tokens")
        seconds = self._dense("seconds")
        indices = np.flatnonzero((tokens > 0) & (seconds > 0))
        return indices, tokens[indices] / seconds[indices]

    def _tokens_so_far(self) -> np.ndarray:
        # Where steps are left out, an entry holds the mean over the steps since the entry before it.
        tokens = self._dense("tokens")
        indices, _ = self.column("tokens")
        tokens[indices] *= np.diff(self.steps[indices], prepend=0)
        return tokens.cumsum()

    def _elapsed_seconds(self) -> np.ndarray:
        """Return the wall-clock time up to each entry, without the waits between attempts."""
        times = np.maximum.accumulate(self._dense("time"))  # the clock may have been set back
        gaps = np.diff(times, prepend=0)
        start_steps = [job.start_step for job in self.reader.jobs.values()]
        starts_attempt = np.isin(np.arange(self._entry_count), self.steps.searchsorted(start_steps, "right"))
        has_no_earlier_time = gaps == times
        # Where the gap says nothing about training, the step's own duration stands in for it.
        return np.where(starts_attempt | has_no_earlier_time, self._dense("seconds"), gaps).cumsum()
