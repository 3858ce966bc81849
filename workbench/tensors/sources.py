"""Where a tensor's elements are. A source is an object that reads any range of them on demand.

Sources nest: a weight of a ZeRO-3 checkpoint is `Rounded(Partitioned([Concatenated([Contiguous, ...])]))`.
"""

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
    """A flat sequence of stored elements that is read on demand."""

    def fill(self, start: int, out: np.ndarray) -> None:
        """Copy `out.size` stored elements, from index `start` on, into the flat array `out`."""


class MalformedError(ValueError):
    """A file's content breaks its format. The message is for the user, and the caller adds the path."""


def damaged(path: Path, cause: str) -> WorkbenchError:
    """Make the error for a file that cannot be read as what it claims to be."""
    return WorkbenchError(cause, where=path, fix="The file is damaged: copy, download or save it again.")


class File:
    """A file of a checkpoint. It remembers its size and time of change, to notice if it is rewritten."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.status = path.stat()
        self.size = self.status.st_size
        if not stat.S_ISREG(self.status.st_mode):  # opening a pipe would wait for ever
            raise WorkbenchError("not a regular file", where=path, fix="Give a checkpoint on disk.")

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset` on, or fewer if the file ends first."""
        descriptor = _cached_descriptor(self)
        return os.pread(descriptor.number, size, offset)

    def fill(self, offset: int, out: np.ndarray) -> None:
        """Fill the flat array `out` with the bytes from `offset` on."""
        descriptor = _cached_descriptor(self)
        unfilled = out.data.cast("B")
        while unfilled:
            done = os.preadv(descriptor.number, [unfilled], offset)
            if not done:
                raise self.changed_error()
            unfilled = unfilled[done:]
            offset += done

    def map(self, offset: int, count: int, dtype: np.dtype) -> np.ndarray:
        """Memory-map `count` elements from the byte `offset` on, which saves the copy that `fill` makes.

        They are unmapped when the last view of the array is freed.
        """
        lead = offset % mmap.ALLOCATIONGRANULARITY  # a mapping has to begin at the start of a page
        size = lead + count * dtype.itemsize
        descriptor = _cached_descriptor(self)
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)  # one large read, if it is not cached
        try:
            mapped = mmap.mmap(descriptor.number, size, flags, mmap.PROT_READ, offset=offset - lead)
        except ValueError:  # the range reaches past the end of the file
            raise self.changed_error() from None
        return np.frombuffer(mapped, dtype, count, lead)

    def changed_error(self) -> WorkbenchError:
        """Make the error for a file that is no longer as it was when its header was read."""
        return WorkbenchError("changed while it was read", where=self.path, fix="Try again once it is saved.")


class _Descriptor:
    """An open file that closes when its last user lets go, so the cache can drop one that a thread reads."""

    number = -1

    def __init__(self, file: File) -> None:
        self.number = os.open(file.path, os.O_RDONLY)
        status = os.fstat(self.number)
        if (status.st_size, status.st_mtime_ns) != (file.size, file.status.st_mtime_ns):
            raise file.changed_error()

    def __del__(self, close: object = os.close) -> None:  # `os` may be gone when Python shuts down
        if self.number >= 0:
            close(self.number)  # type: ignore[operator]


# A checkpoint can have more shards than a process may hold open.
_cached_descriptor = lru_cache(maxsize=128)(_Descriptor)


@dataclass(frozen=True, slots=True)
class Contiguous:
    """Consecutive elements of a file, from a byte offset on."""

    file: File
    offset: int

    def fill(self, start: int, out: np.ndarray) -> None:
        self.file.fill(self.offset + start * out.itemsize, out)


@dataclass(frozen=True, slots=True, eq=False)
class Concatenated:
    """Several sources, end to end."""

    parts: Sequence[ElementSource]
    bounds: Sequence[int]
    """The index at which each part begins, and then the total number of elements."""

    def fill(self, start: int, out: np.ndarray) -> None:
        while out.size:
            index = bisect_right(self.bounds, start) - 1
            size = min(out.size, self.bounds[index + 1] - start)
            self.parts[index].fill(start - self.bounds[index], out[:size])
            start += size
            out = out[size:]


@dataclass(frozen=True, slots=True, eq=False)
class Partitioned:
    """Elements that are split evenly over several sources, as ZeRO-3 splits a parameter over its ranks.

    Element i is `parts[i // partition_size][offset + i % partition_size]`.
    """

    parts: Sequence[ElementSource]
    offset: int
    partition_size: int

    def fill(self, start: int, out: np.ndarray) -> None:
        while out.size:
            index, within = divmod(start, self.partition_size)
            size = min(out.size, self.partition_size - within)
            self.parts[index].fill(self.offset + within, out[:size])
            start += size
            out = out[size:]


@dataclass(frozen=True, slots=True)
class Rounded:
    """Another source's elements, rounded from the dtype `stored` to the narrower dtype `wanted`."""

    source: ElementSource
    stored: Element
    wanted: Element

    def fill(self, start: int, out: np.ndarray) -> None:
        wide = np.empty(out.size, self.stored.stored)
        self.source.fill(start, wide)
        out[:] = self.wanted.encode(self.stored.decode(wide))
