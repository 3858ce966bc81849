"""Views whose elements do not lie in order: transposes, column slices, broadcasts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import as_strided

from workbench.tensors.sources import ElementSource

MAX_READ = 1 << 19
Axes = tuple[tuple[int, int], ...]
"""Size and stride, outermost first."""


def reach(axes: Sequence[tuple[int, int]]) -> int:
    """How many elements lie from a view's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in axes)


def view(base: ElementSource, axes: Sequence[tuple[int, int]]) -> ElementSource:
    """The simplest source for a view, so that equal views compare equal."""
    merged: list[tuple[int, int]] = []
    for size, stride in axes:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size != 1:
            merged.append((size, stride))
    in_order = not merged or (len(merged) == 1 and merged[0][1] == 1)
    return base if in_order else Strided(base, tuple(merged))


@dataclass(frozen=True, slots=True)
class Strided:
    base: ElementSource
    axes: Axes

    def in_storage_order(self) -> ElementSource:
        return view(self.base, sorted(self.axes, key=lambda axis: -axis[1]))

    def fill(self, start: int, out: np.ndarray) -> None:
        shape, strides = zip(*self.axes, strict=True)
        while out.size:
            # The largest box that begins at `start` and ends within `out`.
            index = [int(position) for position in np.unravel_index(start, shape)]
            axis = max((axis for axis, position in enumerate(index) if position), default=0)
            while (row := math.prod(shape[axis + 1 :])) > out.size:
                axis += 1
            rows = min(shape[axis] - index[axis], out.size // row)
            offset = sum(position * stride for position, stride in zip(index, strides, strict=True))
            self._fill_box(offset, strides[axis:], out[: rows * row].reshape(rows, *shape[axis + 1 :]))
            start, out = start + rows * row, out[rows * row :]

    def _fill_box(self, offset: int, strides: tuple[int, ...], box: np.ndarray) -> None:
        axes = list(zip(box.shape, strides, strict=True))
        if reach(axes) <= MAX_READ:
            stretch = np.empty(reach(axes), box.dtype)
            self.base.fill(offset, stretch)
            box[...] = as_strided(stretch, box.shape, [stride * box.itemsize for stride in strides])
            return
        widest = max(range(box.ndim), key=lambda axis: strides[axis] * (box.shape[axis] > 1))
        size, stride = axes.pop(widest)
        has_wide_gaps = stride > 4096 + reach(axes)  # then one read a row costs less than reading them
        size_of_part = 1 if has_wide_gaps else max(1, min(size // 2, MAX_READ // (2 * stride)))
        for first in range(0, size, size_of_part):
            part = (slice(None),) * widest + (slice(first, first + size_of_part),)
            self._fill_box(offset + first * stride, strides, box[part])
