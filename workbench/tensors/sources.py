"""Where a tensor's elements lie. A source reads any stretch of them and holds none."""

import mmap
import os
import stat
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import numpy as np

from workbench.errors import WorkbenchError
from workbench.tensors.elements import Element


class ElementSource(Protocol):
    def fill(self, start: int, out: np.ndarray) -> None:
        """Copy the stored elements from `start` on into the flat array `out`."""


def damaged(path: Path, cause: str) -> WorkbenchError:
    return WorkbenchError(cause, where=path, fix="The file is damaged: copy, download or save it again.")


class File:
    """A file as it was when its header was read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.status = path.stat()
        self.size = self.status.st_size
        if not stat.S_ISREG(self.status.st_mode):
            raise WorkbenchError("not a regular file", where=path, fix="Give a checkpoint on disk.")

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(_opened(self).number, size, offset)

    def fill(self, offset: int, out: np.ndarray) -> None:
        descriptor, unfilled = _opened(self), out.data.cast("B")
        while unfilled:
            done = os.preadv(descriptor.number, [unfilled], offset)
            if not done:
                raise self.changed()
            unfilled, offset = unfilled[done:], offset + done

    def window(self, offset: int, count: int, dtype: np.dtype) -> np.ndarray:
        """Straight from the page cache, which saves a copy. It is unmapped with the last view of it."""
        lead = offset % mmap.ALLOCATIONGRANULARITY
        descriptor, size = _opened(self), lead + count * dtype.itemsize
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)  # one large read, if it is not cached
        try:
            mapped = mmap.mmap(descriptor.number, size, flags, mmap.PROT_READ, offset=offset - lead)
        except ValueError:
            raise self.changed() from None
        return np.frombuffer(mapped, dtype, count, lead)

    def changed(self) -> WorkbenchError:
        return WorkbenchError("changed while it was read", where=self.path, fix="Try again once it is saved.")


class _Descriptor:
    """Closes when its last user lets go, so the cache can drop one that a thread still reads."""

    number = -1

    def __init__(self, file: File) -> None:
        self.number = os.open(file.path, os.O_RDONLY)
        now = os.fstat(self.number)
        if (now.st_size, now.st_mtime_ns) != (file.size, file.status.st_mtime_ns):
            raise file.changed()

    def __del__(self, close: object = os.close) -> None:
        if self.number >= 0:
            close(self.number)  # type: ignore[operator]


# A checkpoint can have more shards than a process may hold open.
_opened = lru_cache(maxsize=128)(_Descriptor)


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive elements of a file, from a byte offset on."""

    file: File
    offset: int

    def fill(self, start: int, out: np.ndarray) -> None:
        self.file.fill(self.offset + start * out.itemsize, out)


@dataclass(frozen=True, slots=True, eq=False)
class Joined:
    """Sources end to end. `bounds` holds where each begins, and where the last one ends."""

    parts: Sequence[ElementSource]
    bounds: Sequence[int]

    def fill(self, start: int, out: np.ndarray) -> None:
        while out.size:
            index = bisect_right(self.bounds, start) - 1
            size = min(out.size, self.bounds[index + 1] - start)
            self.parts[index].fill(start - self.bounds[index], out[:size])
            start, out = start + size, out[size:]


@dataclass(frozen=True, slots=True, eq=False)
class Dealt:
    """`share` elements from each of `parts` in turn, taken at the same `offset` in all."""

    parts: Sequence[ElementSource]
    offset: int
    share: int

    def fill(self, start: int, out: np.ndarray) -> None:
        while out.size:
            index, within = divmod(start, self.share)
            size = min(out.size, self.share - within)
            self.parts[index].fill(self.offset + within, out[:size])
            start, out = start + size, out[size:]


@dataclass(frozen=True, slots=True)
class Rounded:
    """Another source's elements in a narrower dtype."""

    source: ElementSource
    stored: Element
    wanted: Element

    def fill(self, start: int, out: np.ndarray) -> None:
        wide = np.empty(out.size, self.stored.stored)
        self.source.fill(start, wide)
        out[:] = self.wanted.encode(self.stored.decode(wide))
