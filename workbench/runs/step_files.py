"""Look up records by step in the large JSON Lines files of a run: its rows, samples and parameters.

The lines of each file are in the order of their steps, so they are found by binary search, and no file is
ever read in full.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from itertools import takewhile
from typing import Any, Literal

from workbench.runs.layout import Attempt
from workbench.runs.lines import FileContent, line_at, mapped, parse
from workbench.runs.reader import RunReader

StepFile = Literal["rows", "samples", "parameters"]
"""The property of `Attempt` that gives the file's path."""


def last_valid_steps(reader: RunReader) -> dict[Attempt, float]:
    """Map each attempt, oldest first, to the last of its steps that no later attempt has repeated."""
    newest_first = []
    last_step = math.inf
    for attempt, job in reversed(reader.jobs.items()):
        newest_first.append((attempt, last_step))
        last_step = min(last_step, job.start_step)
    return dict(reversed(newest_first))


def _forwards(content: FileContent, offset: int) -> Iterator[dict[str, Any]]:
    """Yield the records from the line that holds `offset` on, passing over lines that have no step."""
    start, end = line_at(content, offset)
    while end >= 0:
        record = parse(content[start:end])
        if isinstance(record.get("step"), int):
            yield record
        start = end + 1
        end = content.find(b"\n", start)


def _backwards(content: FileContent, offset: int) -> Iterator[dict[str, Any]]:
    """Yield the records before `offset`, the last first, passing over lines that have no step."""
    while offset > 0:
        start, end = line_at(content, offset - 1)
        if end >= 0:
            record = parse(content[start:end])
            if isinstance(record.get("step"), int):
                yield record
        offset = start


def offset_of(content: FileContent, step: float) -> int:
    """Return the byte at which the lines of `step`, or else of later steps, begin."""

    def step_at(offset: int) -> float:
        record = next(_forwards(content, offset), None)
        return record["step"] if record else math.inf

    return bisect_left(range(len(content)), step, key=step_at)


def until(reader: RunReader, file: StepFile, step: float = math.inf) -> Iterator[dict[str, Any]]:
    """Yield the run's records of `step` and earlier, the newest first."""
    for attempt, last_step in reversed(last_valid_steps(reader).items()):
        with mapped(getattr(attempt, file)) as content:
            yield from _backwards(content, offset_of(content, min(step, last_step) + 1))


def since(reader: RunReader, file: StepFile, step: int) -> Iterator[dict[str, Any]]:
    """Yield the run's records of `step` and later, the oldest first."""
    for attempt, last_step in last_valid_steps(reader).items():
        with mapped(getattr(attempt, file)) as content:
            for record in _forwards(content, offset_of(content, step)):
                if record["step"] > last_step:
                    break
                yield record


def at(reader: RunReader, file: StepFile, step: int) -> list[dict[str, Any]]:
    """Return the run's records of exactly this step."""
    return list(takewhile(lambda record: record["step"] == step, since(reader, file, step)))
