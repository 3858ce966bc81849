"""Parameter statistics through a run, from an even sample of their records."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from workbench.dtypes import DTYPES, canonical
from workbench.runs.layout import Attempt
from workbench.runs.lines import mapped, parse
from workbench.runs.reader import RunReader
from workbench.runs.step_files import Content, line_at, offset_of, size_of, spans

MOST_PROBES = 256
MOST_BYTES = 12 << 20
NEAR_OVERFLOW = 0.5
FAULTS = ("not finite", "near overflow", "bad gradient", "dead")
STORED = ("mean", "std", "min", "max", "nonfinite", "grad_norm", "update_ratio")


@dataclass(frozen=True, eq=False)
class Tensors:
    """`values` has a row for each statistic of STORED and step, and a column for each tensor."""

    names: list[str]
    shapes: list[list[int]]
    dtypes: list[str]
    steps: np.ndarray
    values: np.ndarray
    known: np.ndarray
    """Tells a NaN that was measured from a value that was not."""

    def __getitem__(self, name: str) -> np.ndarray:
        if name == "largest":
            return self._largest
        return self.values[:, STORED.index(name)]

    def is_known(self, name: str) -> np.ndarray:
        return self.known[:, STORED.index("max" if name == "largest" else name)]

    @cached_property
    def _largest(self) -> np.ndarray:
        return np.maximum(np.abs(self["min"]), np.abs(self["max"]))

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.array([math.prod(shape) for shape in self.shapes], float)

    @cached_property
    def faults(self) -> list[str]:
        """What is wrong with each tensor at the newest step, or an empty string."""
        if not len(self.steps):
            return [""] * len(self.names)
        limits = [DTYPES.get(canonical(dtype), DTYPES["fp32"]).largest for dtype in self.dtypes]
        tests = [
            self["nonfinite"][-1] > 0,
            self["largest"][-1] > np.array(limits) * NEAR_OVERFLOW,
            self.is_known("grad_norm")[-1] & ~np.isfinite(self["grad_norm"][-1]),
            # One record is not enough: LoRA's A has no gradient until B has left zero.
            (self["grad_norm"][-3:] == 0).all(0) & (len(self.steps) > 1),
        ]
        return np.select(tests, FAULTS, "").tolist()


def _arrays(record: dict[str, Any], count: int) -> tuple[int, np.ndarray, np.ndarray] | None:
    try:
        lists = [record.get(name) or [None] * count for name in STORED]
        values = np.array(lists, float).reshape(len(STORED), count)
        known = ~np.isnan(values)
        for row in np.flatnonzero(~known.all(1)):
            known[row] = [value is not None for value in lists[row]]
        return int(record["step"]), values, known
    except (KeyError, TypeError, ValueError):  # the layout, or a damaged line
        return None


class TensorHistory:
    def __init__(self, reader: RunReader) -> None:
        self.reader = reader
        self._sizes: list[int] | None = None
        self._lines: dict[tuple[Attempt, int], Any] = {}

    def read(self) -> Tensors:
        """The same object for as long as nothing is added."""
        attempts = spans(self.reader)
        sizes = [size_of(attempt.parameters) for attempt, _ in attempts]
        if self._sizes is None or (sizes != self._sizes and any(sizes)):
            self._sizes, self._tensors = sizes, self._sample(attempts, sum(sizes))
        return self._tensors

    def _sample(self, attempts: list[tuple[Attempt, float]], size: int) -> Tensors:
        layout: dict[str, Any] = {"name": [], "shape": [], "dtype": []}
        lines: dict[tuple[Attempt, int], Any] = {}
        for attempt, last in attempts:
            with mapped(attempt.parameters) as content:
                first = parse(content[: content.find(b"\n") + 1])
                if not layout.keys() <= first.keys():
                    continue
                if first["name"] != layout["name"]:
                    layout, lines = first, {}
                for start, end in _probes(content, offset_of(content, last + 1), size):
                    known = self._lines.get((attempt, start))
                    lines[attempt, start] = known or _arrays(parse(content[start:end]), len(layout["name"]))
        self._lines = lines
        by_step: dict[int, Any] = {}
        for line in filter(None, lines.values()):
            by_step.setdefault(line[0], line)  # a resume measures its first step again, with no gradient
        shape = len(by_step), len(STORED), len(layout["name"])
        values, known = (
            np.array([line[part] for line in by_step.values()]).reshape(shape) for part in (1, 2)
        )
        steps = np.array(list(by_step))
        return Tensors(layout["name"], layout["shape"], layout["dtype"], steps, values, known.astype(bool))


def _probes(content: Content, end: int, size: int) -> list[tuple[int, int]]:
    """Whole lines before `end`: the first, the last three, and those at evenly spaced bytes."""
    end = content.rfind(b"\n", 0, end) + 1
    ends = [content.find(b"\n") + 1, end - 1]
    for _ in range(2):
        ends.append(line_at(content, max(ends[-1], 0))[0] - 1)
    width = max(ends[1] - ends[2], 1)
    count = min(MOST_PROBES, MOST_BYTES // width + 8)
    # A power of two, so that a growing file is probed at the same places and they need not be parsed again.
    stride = 1 << (size // count).bit_length() if size > count * width else max(width // 2, 1)
    offsets = [*ends, *range(0, end, stride)]
    return sorted({line_at(content, offset) for offset in offsets if 0 <= offset < end})
