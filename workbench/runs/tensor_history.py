"""Read each tensor's statistics through a run, from an even sample of the lines of parameters.jsonl.

That file's first line, the header, names the tensors. Each later line has a step and, for each statistic, a
list with a value for each tensor.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from workbench.dtypes import DTYPES, canonical
from workbench.runs.layout import Attempt
from workbench.runs.lines import FileContent, line_at, mapped, parse, size_of
from workbench.runs.reader import RunReader
from workbench.runs.step_files import last_valid_steps, offset_of

MAX_SAMPLED_LINES = 256
MAX_SAMPLED_BYTES = 12 << 20
NEAR_OVERFLOW = 0.5
"""The share of its dtype's largest value beyond which a tensor is reported."""
DEAD_RECORDS = 3
"""A tensor is dead if its gradient was zero in this many of the newest records."""
PROBLEMS = ("not finite", "near overflow", "bad gradient", "dead")
"""What can be wrong with a tensor, the gravest first."""
STORED_STATISTICS = ("mean", "std", "min", "max", "nonfinite", "grad_norm", "update_ratio")


@dataclass(frozen=True, eq=False)
class TensorSeries:
    """The statistics of every tensor at the sampled steps."""

    names: list[str]
    shapes: list[list[int]]
    dtypes: list[str]
    steps: np.ndarray
    values: np.ndarray
    """Its axes are the steps, `STORED_STATISTICS` and the tensors."""
    known: np.ndarray
    """Which of `values` were recorded. It tells a NaN that was measured from a value that is missing."""

    def __getitem__(self, statistic: str) -> np.ndarray:
        """Return a statistic with a row for each step and a column for each tensor.

        Besides the stored ones there is `largest`, the largest absolute value.
        """
        if statistic == "largest":
            return self._largest
        return self.values[:, STORED_STATISTICS.index(statistic)]

    def is_known(self, statistic: str) -> np.ndarray:
        """Return which of the values in `self[statistic]` were recorded."""
        stored = "max" if statistic == "largest" else statistic
        return self.known[:, STORED_STATISTICS.index(stored)]

    @cached_property
    def _largest(self) -> np.ndarray:
        return np.maximum(np.abs(self["min"]), np.abs(self["max"]))

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of elements in each tensor."""
        return np.array([math.prod(shape) for shape in self.shapes], float)

    @cached_property
    def problems(self) -> list[str]:
        """For each tensor, the gravest of `PROBLEMS` that it has at the newest step, or an empty string."""
        if not len(self.steps):
            return [""] * len(self.names)
        limits = np.array([DTYPES.get(canonical(dtype), DTYPES["fp32"]).largest for dtype in self.dtypes])
        not_finite = self["nonfinite"][-1] > 0
        near_overflow = self["largest"][-1] > limits * NEAR_OVERFLOW
        bad_gradient = self.is_known("grad_norm")[-1] & ~np.isfinite(self["grad_norm"][-1])
        # One record is not enough: LoRA's A has no gradient until B has left zero.
        dead = (self["grad_norm"][-DEAD_RECORDS:] == 0).all(0) & (len(self.steps) > 1)
        return np.select([not_finite, near_overflow, bad_gradient, dead], PROBLEMS, "").tolist()


class _Measurement(NamedTuple):
    """One line of the file. Its arrays have a row for each statistic and a column for each tensor."""

    step: int
    values: np.ndarray
    known: np.ndarray


def _measurement(record: dict[str, Any], tensor_count: int) -> _Measurement | None:
    """Convert a parsed line, or return None for the header or a damaged line."""
    try:
        lists = [record.get(name) or [None] * tensor_count for name in STORED_STATISTICS]
        values = np.array(lists, float).reshape(len(STORED_STATISTICS), tensor_count)
        known = ~np.isnan(values)
        # numpy turns None into NaN too, so a statistic with any NaN is looked at value by value.
        for row in np.flatnonzero(~known.all(1)):
            known[row] = [value is not None for value in lists[row]]
        return _Measurement(int(record["step"]), values, known)
    except (KeyError, TypeError, ValueError):
        return None


def _sample_lines(content: FileContent, end: int, total_bytes: int) -> list[tuple[int, int]]:
    """Choose complete lines before the byte `end`, and return the start and end of each.

    They are the first measurement, the last three, and lines at evenly spaced bytes. `total_bytes` is the
    size of all the attempts' files together, which share one budget of lines.
    """
    end = content.rfind(b"\n", 0, end) + 1
    first_measurement = content.find(b"\n") + 1
    last_newlines = [end - 1]
    for _ in range(DEAD_RECORDS - 1):
        line_start, _ = line_at(content, max(last_newlines[-1], 0))
        last_newlines.append(line_start - 1)

    line_bytes = max(last_newlines[0] - last_newlines[1], 1)
    budget = min(MAX_SAMPLED_LINES, MAX_SAMPLED_BYTES // line_bytes + 8)
    if total_bytes > budget * line_bytes:
        # With a power of two, a growing file is sampled at the same places, which need no parsing again.
        stride = 1 << (total_bytes // budget).bit_length()
    else:
        stride = max(line_bytes // 2, 1)  # which hits every line
    offsets = [first_measurement, *last_newlines, *range(0, end, stride)]
    return sorted({line_at(content, offset) for offset in offsets if 0 <= offset < end})


class TensorHistory:
    """Reads a run's `TensorSeries`, and parses no line twice as the run goes on."""

    def __init__(self, reader: RunReader) -> None:
        self.reader = reader
        self._file_sizes: list[int] | None = None
        self._parsed: dict[tuple[Attempt, int], _Measurement | None] = {}
        """The lines that were last sampled, by attempt and first byte."""

    def read(self) -> TensorSeries:
        """Return the statistics so far. It is the same object for as long as nothing is added."""
        sizes = [size_of(attempt.parameters) for attempt in self.reader.jobs]
        # If all the files are gone, the run was deleted, and what was read stays on show.
        if self._file_sizes is None or (sizes != self._file_sizes and any(sizes)):
            self._series = self._sample(sum(sizes))
            self._file_sizes = sizes
        return self._series

    def _sample(self, total_bytes: int) -> TensorSeries:
        header: dict[str, Any] = {"name": [], "shape": [], "dtype": []}
        parsed: dict[tuple[Attempt, int], _Measurement | None] = {}
        for attempt, last_step in last_valid_steps(self.reader).items():
            with mapped(attempt.parameters) as content:
                first_line = parse(content[: content.find(b"\n") + 1])
                if not header.keys() <= first_line.keys():
                    continue
                if first_line["name"] != header["name"]:  # earlier attempts measured other tensors
                    header = first_line
                    parsed = {}
                for start, end in _sample_lines(content, offset_of(content, last_step + 1), total_bytes):
                    measurement = self._parsed.get((attempt, start))
                    if measurement is None:
                        measurement = _measurement(parse(content[start:end]), len(header["name"]))
                    parsed[attempt, start] = measurement
        self._parsed = parsed

        # A resume measures the step of its checkpoint again, with no gradient, so the earlier line is kept.
        by_step: dict[int, _Measurement] = {}
        for measurement in filter(None, parsed.values()):
            by_step.setdefault(measurement.step, measurement)
        shape = len(by_step), len(STORED_STATISTICS), len(header["name"])
        return TensorSeries(
            names=header["name"],
            shapes=header["shape"],
            dtypes=header["dtype"],
            steps=np.array(list(by_step)),
            values=np.array([each.values for each in by_step.values()]).reshape(shape),
            known=np.array([each.known for each in by_step.values()], bool).reshape(shape),
        )
