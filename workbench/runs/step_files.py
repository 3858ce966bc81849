"""Rows, samples and statistics by step. These files get large, so they are searched and never read whole."""

import math
import mmap
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from workbench.runs.layout import Attempt
from workbench.runs.lines import mapped, parse
from workbench.runs.reader import RunReader

Content = mmap.mmap | bytes


def size_of(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


def spans(reader: RunReader) -> list[tuple[Attempt, float]]:
    """Each attempt, oldest first, with the last of its steps that no later one did again."""
    found, last = [], math.inf
    for attempt, job in reversed(reader.jobs.items()):
        found.append((attempt, last))
        last = min(last, job.start_step)
    return found[::-1]


def line_at(content: Content, offset: int) -> tuple[int, int]:
    """Where the line that holds this byte starts and ends. The end is -1 while it is half written."""
    return content.rfind(b"\n", 0, offset) + 1, content.find(b"\n", offset)


def _forwards(content: Content, offset: int) -> Iterator[dict[str, Any]]:
    start, end = line_at(content, offset)
    while end >= 0:
        if isinstance((record := parse(content[start:end])).get("step"), int):
            yield record
        start, end = end + 1, content.find(b"\n", end + 1)


def _backwards(content: Content, offset: int) -> Iterator[dict[str, Any]]:
    while offset > 0:
        start, end = line_at(content, offset - 1)
        if end >= 0 and isinstance((record := parse(content[start:end])).get("step"), int):
            yield record
        offset = start


def offset_of(content: Content, step: float) -> int:
    """Where the lines of this step, or else of later ones, begin."""

    def step_at(offset: int) -> float:
        return next(_forwards(content, offset), {"step": math.inf})["step"]

    return bisect_left(range(len(content)), step, key=step_at)


def until(reader: RunReader, name: str, step: float = math.inf) -> Iterator[dict[str, Any]]:
    """The records of an attempt's file `name`, from this step backwards."""
    for attempt, last in reversed(spans(reader)):
        with mapped(getattr(attempt, name)) as content:
            yield from _backwards(content, offset_of(content, min(step, last) + 1))


def since(reader: RunReader, name: str, step: int) -> Iterator[dict[str, Any]]:
    for attempt, last in spans(reader):
        with mapped(getattr(attempt, name)) as content:
            for record in _forwards(content, offset_of(content, step)):
                if record["step"] > last:
                    break
                yield record


def at(reader: RunReader, name: str, step: int) -> list[dict[str, Any]]:
    return list(takewhile(lambda record: record["step"] == step, since(reader, name, step)))
