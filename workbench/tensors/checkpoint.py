"""What every reader returns: named tensors whose values are read on demand.

A file's header may claim anything, so this module also sets the limits on what a reader accepts.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.tensors.elements import Element
from workbench.tensors.sources import Contiguous, ElementSource, File, MalformedError
from workbench.tensors.stats import CHUNK
from workbench.tensors.strided import Strided

MAX_TENSORS = 1_000_000
MAX_NAME_LENGTH = 1024
MAX_DIMENSIONS = 32
MAPPED_BYTES = 4 << 20
"""How much of a large tensor is memory-mapped at a time."""


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """A tensor of a checkpoint: its dtype, its shape, and where to read its elements."""

    element: Element
    shape: tuple[int, ...]
    source: ElementSource

    @property
    def count(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def values(self, start: int, stop: int) -> np.ndarray:
        """Read and decode the elements from `start` up to `stop`, in row-major order."""
        stored = np.empty(stop - start, self.element.stored)
        if stored.size:
            self.source.fill(start, stored)
        return self.element.decode(stored)

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        """Yield the values from `start` up to `stop`, CHUNK at a time."""
        if stop is None:
            stop = self.count
        if stop - start < CHUNK or not isinstance(self.source, Contiguous):
            for first in range(start, stop, CHUNK):
                yield self.values(first, min(first + CHUNK, stop))
            return
        # A long range of one file is mapped, which is faster than copying it.
        dtype = self.element.stored
        step = MAPPED_BYTES // dtype.itemsize
        for first in range(start, stop, step):
            offset = self.source.offset + first * dtype.itemsize
            mapped = self.source.file.map(offset, min(step, stop - first), dtype)
            for index in range(0, mapped.size, CHUNK):
                yield self.element.decode(mapped[index : index + CHUNK])

    def in_any_order(self) -> "Tensor":
        """Return a tensor of the same elements, in the order that reads fastest."""
        if isinstance(self.source, Strided):
            return Tensor(self.element, (self.count,), self.source.in_storage_order())
        return self

    def identity(self) -> object:
        """Return a key that is equal for tied tensors, which are the same elements under two names."""
        if not self.count:
            return object()  # empty tensors can share an address without being tied
        return (self.in_any_order().source, self.count, self.element.name)


@dataclass(frozen=True)
class Checksum:
    """The CRC-32 that a zip records for a range of its bytes."""

    file: File
    offset: int
    size: int
    crc: int


@dataclass
class Checkpoint:
    """The tensors of a file or folder, and what was noticed while its headers were read."""

    where: str
    """The path or name that titles and errors show."""
    kind: str
    """Its format, in words for people, such as `ZeRO-3, 8 ranks, master`."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    missing: list[Path] = field(default_factory=list)
    """Shards that should be there and are not."""
    checksums: list[Checksum] = field(default_factory=list)
    """The checksums of the tensors' bytes. Only `torch_file.verify` checks them, since that reads it all."""
    state: str = "weights"
    """What the tensors are: `weights`, `master`, `exp_avg` or `exp_avg_sq`."""

    def add(self, name: str, tensor: Tensor) -> None:
        """Add a tensor. If its name is taken, a number is appended to it."""
        if len(self.tensors) >= MAX_TENSORS:
            raise past_limit(self.where, f"{MAX_TENSORS:,} tensors")
        if len(name) > MAX_NAME_LENGTH:
            raise past_limit(self.where, f"{MAX_NAME_LENGTH:,} characters in a name")
        while name in self.tensors:  # {"a.b": x, "a": {"b": y}} holds two tensors
            name = f"{name}#{len(self.tensors)}"
        self.tensors[name] = tensor

    def skip(self, name: str, what: str) -> None:
        """Warn that the entry `name` is not read, because it is `what`, such as "a sparse tensor"."""
        what = what[:200]
        self.findings.append(Finding("warning", name, f"skipped {what}", code=f"skipped:{what}"))

    def note(self, message: str, code: str) -> None:
        """Add a note about the checkpoint as a whole."""
        self.findings.append(Finding("note", "", message, code=code))


def past_limit(where: object, limit: str) -> WorkbenchError:
    """Make the error for a file that exceeds `limit`, such as "100 levels of nesting"."""
    return WorkbenchError(f"past the limit of {limit}", where=where, fix="Is it really a checkpoint?")


def checked_sizes(value: Any) -> tuple[int, ...]:
    """Return a file's shape, strides or offsets as a tuple. Raise MalformedError unless they are valid."""
    if not isinstance(value, list | tuple) or len(value) > MAX_DIMENSIONS:
        raise MalformedError(f"a shape is not a list of at most {MAX_DIMENSIONS} sizes")
    if not all(type(size) is int and 0 <= size < 2**63 for size in value):
        raise MalformedError("a size or offset is negative, too large or not a whole number")
    return tuple(value)


_NUMBER = re.compile(r"[0-9]+")
_ADAPTER_NAME = re.compile(r"(\.modules_to_save)?\.default\b((?<=magnitude_vector\.default)\.weight)?")


def as_peft_saves(name: str) -> str:
    """Turn the name that an adapter's tensor has in a loaded PEFT model into its name in PEFT's files.

    The files leave out the adapter's own name, which is `default`:

        q.lora_A.default.weight                 ->  q.lora_A.weight
        score.modules_to_save.default.weight    ->  score.weight
        q.lora_magnitude_vector.default.weight  ->  q.lora_magnitude_vector
    """
    return _ADAPTER_NAME.sub("", name)


def natural_key(name: str) -> str:
    """Return a sort key that puts layer 2 before layer 10."""
    return _NUMBER.sub(lambda match: match[0].zfill(12), name)
