"""One pass over tensors, a chunk at a time on a few threads, in constant memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from workbench.tensors.cast import Cast
from workbench.tensors.checkpoint import Tensor
from workbench.tensors.diff import Change, compare
from workbench.tensors.histogram import SAMPLE, sketch
from workbench.tensors.stats import CHUNK, Stats, summarise

THREADS = min(4, os.cpu_count() or 1)
PIECE = 16 * CHUNK
"""What one thread takes at a time. It is fixed, so results do not depend on the number of threads."""

T = TypeVar("T")


class Measures(NamedTuple):
    stats: Stats = Stats()
    overflow: int = 0
    underflow: int = 0
    change: Change | None = None
    histogram: bytes = b""

    def merge(self, other: "Measures") -> "Measures":
        both = self.change and other.change and self.change.merge(other.change)
        return Measures(
            self.stats.merge(other.stats),
            self.overflow + other.overflow,
            self.underflow + other.underflow,
            both or self.change or other.change,
        )


def _in_order(jobs: Iterable[tuple[int, Callable[[], T]]]) -> Iterator[T]:
    """Each job's result. Small jobs stay on this thread, where they do not fight over the GIL."""
    # Freeing one large block makes glibc keep the chunks' memory, instead of mapping it anew each time.
    np.empty(16 << 20, np.uint8)
    with ThreadPoolExecutor(THREADS) as pool:
        waiting: deque[Callable[[], T]] = deque()
        for size, job in jobs:
            waiting.append(pool.submit(job).result if size >= CHUNK // 2 else job)
            if len(waiting) > 4 * THREADS:
                yield waiting.popleft()()
        yield from (result() for result in waiting)


def _piece(
    tensor: Tensor, other: Tensor | None, cast: Cast | None, step: int, first: int
) -> tuple[Measures, list[np.ndarray]]:
    total, samples, start = Measures(change=Change() if other else None), [], first
    stop = min(first + PIECE, tensor.count)
    others = other.chunks(first, stop) if other else iter(())
    for values in tensor.chunks(first, stop):
        change = compare(values, tensor.element, next(others), other.element) if other else None
        overflow, underflow = cast.losses(values) if cast else (0, 0)
        measures = Measures(summarise(values), overflow, underflow, change)
        total = total.merge(measures) if start > first else measures
        if step:
            samples.append(values[-start % step :: step].copy())
        start += values.size
    return total, samples


def _fastest(tensor: Tensor, other: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if other is None or getattr(tensor.source, "axes", None) == getattr(other.source, "axes", None):
        return tensor.in_any_order(), other and other.in_any_order()
    return tensor, other


def measure(
    pairs: list[tuple[Tensor, Tensor | None]],
    cast: Cast | None = None,
    histograms: bool = False,
    advance: Callable[[int], None] = lambda _: None,
) -> Iterator[Measures]:
    """Of each tensor, compared with its partner if it has one. `advance` is told of the bytes read."""

    def jobs() -> Iterator[tuple[int, Callable[[], tuple[Measures, list[np.ndarray]]]]]:
        for tensor, other in pairs:
            count = tensor.count
            step = (count // SAMPLE | 1) if histograms else 0  # odd, so that it visits every column
            for first in range(0, count or 1, PIECE):
                yield count - first, partial(_piece, *_fastest(tensor, other), cast, step, first)

    results = _in_order(jobs())
    for tensor, _ in pairs:
        total, sample = Measures(), []
        for first in range(0, tensor.count or 1, PIECE):
            measures, samples = next(results)
            total = total.merge(measures) if first else measures
            sample += samples
            advance(measures.stats.count * tensor.element.stored.itemsize)
        yield total._replace(histogram=sketch(np.concatenate(sample), total.stats)) if sample else total
