"""Reads every value of some tensors once, on a few threads and in constant memory, and measures them.

A tensor is cut into pieces, each of which is one thread's job. A piece is read a chunk at a time. Results are
merged in order, so they do not depend on the number of threads.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from workbench.tensors.cast import Cast
from workbench.tensors.checkpoint import Tensor
from workbench.tensors.diff import Change, compare
from workbench.tensors.histogram import SAMPLE, sketch
from workbench.tensors.stats import CHUNK, Stats, summarise

THREADS = min(4, os.cpu_count() or 1)
PIECE = 16 * CHUNK
"""The number of elements in one thread's job."""


class Measures(NamedTuple):
    """All that is measured of a tensor, of a part of one, or of several together."""

    stats: Stats = Stats()
    overflow: int = 0
    """Under --cast, how many finite values would be too large for that dtype. Otherwise 0."""
    underflow: int = 0
    """Under --cast, how many non-zero values would become zero in that dtype. Otherwise 0."""
    change: Change | None = None
    """Under --diff, the difference from the other checkpoint's tensor, if that has the same shape."""
    histogram: bytes = b""
    """The heights of the bars from `histogram.sketch`. Empty unless histograms were asked for."""

    def merge(self, other: "Measures") -> "Measures":
        """Return the measures of both together. Sketches have different bins, so the result has none."""
        if self.change and other.change:
            change: Change | None = self.change.merge(other.change)
        else:
            change = self.change or other.change
        return Measures(
            self.stats.merge(other.stats),
            self.overflow + other.overflow,
            self.underflow + other.underflow,
            change,
        )


# A piece's measures, and from each of its chunks the values that were sampled for the sketch.
_PieceResult = tuple[Measures, list[np.ndarray]]
_Job = Callable[[], _PieceResult]


def _run_in_order(jobs: Iterable[tuple[int, _Job]]) -> Iterator[_PieceResult]:
    """Run jobs, each given with its number of elements, and yield their results in the same order."""
    # glibc maps and unmaps each block above a threshold, which is slow, and raises the threshold to the size
    # of any such block that is freed. After this one, it reuses the memory of the smaller chunks.
    np.empty(16 << 20, np.uint8)
    with ThreadPoolExecutor(THREADS) as pool:
        waiting: deque[_Job] = deque()
        for size, job in jobs:
            if size >= CHUNK // 2:
                waiting.append(pool.submit(job).result)
            else:  # small jobs would only fight over the GIL, so this thread runs them when their turn comes
                waiting.append(job)
            if len(waiting) > 4 * THREADS:
                yield waiting.popleft()()
        for result in waiting:
            yield result()


def _measure_piece(
    tensor: Tensor, partner: Tensor | None, cast: Cast | None, sample_every: int, first: int
) -> _PieceResult:
    """Measure the piece that begins at element `first`. If `sample_every` is 0, sample nothing."""
    total = Measures(change=Change() if partner else None)  # what an empty tensor gets
    samples = []
    start = first
    stop = min(first + PIECE, tensor.count)
    partner_chunks = partner.chunks(first, stop) if partner else iter(())
    for values in tensor.chunks(first, stop):
        change = compare(values, tensor.element, next(partner_chunks), partner.element) if partner else None
        overflow, underflow = cast.count_lost(values) if cast else (0, 0)
        measures = Measures(summarise(values), overflow, underflow, change)
        total = total.merge(measures) if start > first else measures
        if sample_every:
            # Sample the values whose index in the tensor is a multiple of `sample_every`. They are copied,
            # since a view would keep the whole chunk in memory.
            samples.append(values[-start % sample_every :: sample_every].copy())
        start += values.size
    return total, samples


def _in_fastest_order(tensor: Tensor, partner: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Switch to the order of storage, unless the partner's elements would then no longer line up."""
    if partner is None:
        return tensor.in_any_order(), None
    if getattr(tensor.source, "axes", None) == getattr(partner.source, "axes", None):
        return tensor.in_any_order(), partner.in_any_order()
    return tensor, partner


def _piece_starts(count: int) -> range:
    return range(0, max(count, 1), PIECE)  # an empty tensor has one empty piece


def measure(
    pairs: list[tuple[Tensor, Tensor | None]],
    cast: Cast | None = None,
    histograms: bool = False,
    advance: Callable[[int], None] = lambda _: None,
) -> Iterator[Measures]:
    """Yield the measures of each tensor, which is compared with its partner if it has one.

    `advance` is called after each piece, with the number of bytes in it.
    """

    def jobs() -> Iterator[tuple[int, _Job]]:
        for pair in pairs:
            tensor, partner = _in_fastest_order(*pair)
            count = tensor.count
            # The interval is odd, or it would keep hitting the same columns of a matrix of even width.
            sample_every = (count // SAMPLE) | 1 if histograms else 0
            for first in _piece_starts(count):
                yield count - first, partial(_measure_piece, tensor, partner, cast, sample_every, first)

    results = _run_in_order(jobs())
    for tensor, _ in pairs:
        total = Measures()
        samples = []
        for first in _piece_starts(tensor.count):
            measures, piece_samples = next(results)
            total = total.merge(measures) if first else measures
            samples += piece_samples
            advance(measures.stats.count * tensor.element.stored.itemsize)
        if samples:
            total = total._replace(histogram=sketch(np.concatenate(samples), total.stats))
        yield total
