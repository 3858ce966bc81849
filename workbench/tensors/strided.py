"""Views whose elements are not stored in order: transposes, column slices and broadcasts.

torch saves a view as its storage with a size and a stride for each axis. The element at (i₀, i₁, ...) is
element Σ iₖ · strideₖ of the storage, counted from the view's first. Strides are in elements, and a broadcast
axis has stride 0.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import as_strided

from workbench.tensors.sources import ElementSource

MAX_READ = 1 << 19
"""The most elements that are read from the storage at once."""
MAX_GAP = 4096
"""The longest run of unwanted elements to read through. A longer gap is cheaper to skip with a new read."""

Axes = tuple[tuple[int, int], ...]
"""The size and the stride of each axis, outermost first."""


def extent(axes: Sequence[tuple[int, int]]) -> int:
    """Count the stored elements from a view's first to its last, those in the gaps included."""
    return 1 + sum((size - 1) * stride for size, stride in axes)


def view(base: ElementSource, axes: Sequence[tuple[int, int]]) -> ElementSource:
    """Return the simplest source for a view of `base`, so that equal views compare equal.

    Axes of size 1 are dropped. Two adjacent axes merge if the outer's stride is the inner's size times its
    stride. A view that is left with one axis of stride 1, or with no axis, is `base` itself.
    """
    merged: list[tuple[int, int]] = []
    for size, stride in axes:
        if merged and merged[-1][1] == size * stride:
            outer_size = merged[-1][0]
            merged[-1] = (outer_size * size, stride)
        elif size != 1:
            merged.append((size, stride))
    is_contiguous = not merged or (len(merged) == 1 and merged[0][1] == 1)
    return base if is_contiguous else Strided(base, tuple(merged))


@dataclass(frozen=True, slots=True)
class Strided:
    """The elements of a view of `base`, in the view's row-major order."""

    base: ElementSource
    axes: Axes

    def in_storage_order(self) -> ElementSource:
        """Return the same elements with the largest stride outermost, which undoes a transpose."""
        return view(self.base, sorted(self.axes, key=lambda axis: -axis[1]))

    def fill(self, start: int, out: np.ndarray) -> None:
        # The range is split into rectangular sub-arrays, called boxes: a partial row, then whole rows, then
        # whole matrices, and smaller pieces again at the end. Each iteration reads the largest box that
        # begins at `start`.
        shape, strides = zip(*self.axes, strict=True)
        while out.size:
            index = [int(position) for position in np.unravel_index(start, shape)]
            # The box runs along `axis`, and covers all of every later axis. So those have to be at
            # index 0, and one step along `axis` has to fit in `out`.
            axis = max((axis for axis, position in enumerate(index) if position), default=0)
            while math.prod(shape[axis + 1 :]) > out.size:
                axis += 1
            row_shape = shape[axis + 1 :]
            row_size = math.prod(row_shape)
            rows = min(shape[axis] - index[axis], out.size // row_size)
            offset = sum(position * stride for position, stride in zip(index, strides, strict=True))
            box_size = rows * row_size
            self._fill_box(offset, strides[axis:], out[:box_size].reshape(rows, *row_shape))
            start += box_size
            out = out[box_size:]

    def _fill_box(self, offset: int, strides: tuple[int, ...], box: np.ndarray) -> None:
        """Read the storage that `box` spans, and pick its elements out. Split a box that spans too much."""
        axes = list(zip(box.shape, strides, strict=True))
        if extent(axes) <= MAX_READ:
            spanned = np.empty(extent(axes), box.dtype)
            self.base.fill(offset, spanned)
            box[...] = as_strided(spanned, box.shape, [stride * box.itemsize for stride in strides])
            return
        # Split along the axis with the largest stride.
        outer_axis = max(range(box.ndim), key=lambda axis: strides[axis] if box.shape[axis] > 1 else 0)
        size, stride = axes.pop(outer_axis)
        has_wide_gaps = stride > MAX_GAP + extent(axes)
        # Across wide gaps each index is read alone. Otherwise a part is at most half the axis, so that the
        # recursion ends, and spans at most half of MAX_READ along it.
        part_size = 1 if has_wide_gaps else max(1, min(size // 2, MAX_READ // (2 * stride)))
        earlier_axes = (slice(None),) * outer_axis
        for first in range(0, size, part_size):
            part = box[(*earlier_axes, slice(first, first + part_size))]
            self._fill_box(offset + first * stride, strides, part)
