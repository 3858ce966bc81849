"""What every reader returns: named tensors that are read on demand."""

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
from workbench.tensors.sources import ElementSource, File, Span
from workbench.tensors.stats import CHUNK
from workbench.tensors.strided import Strided

MAX_TENSORS = 1_000_000
MAX_NAME_LENGTH = 1024
MAX_DIMENSIONS = 32
WINDOW_BYTES = 4 << 20


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    element: Element
    shape: tuple[int, ...]
    source: ElementSource

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def stored(self, start: int, stop: int) -> np.ndarray:
        """Elements `start` to `stop` in row-major order, as they are stored."""
        out = np.empty(stop - start, self.element.stored)
        if out.size:
            self.source.fill(start, out)
        return out

    def values(self, start: int, stop: int) -> np.ndarray:
        return self.element.decode(self.stored(start, stop))

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        """The values from `start` to `stop`, CHUNK at a time."""
        stop, dtype = self.count if stop is None else stop, self.element.stored
        if stop - start < CHUNK or not isinstance(self.source, Span):
            yield from (self.values(first, min(first + CHUNK, stop)) for first in range(start, stop, CHUNK))
            return
        step = WINDOW_BYTES // dtype.itemsize
        for first in range(start, stop, step):
            offset = self.source.offset + first * dtype.itemsize
            window = self.source.file.window(offset, min(step, stop - first), dtype)
            for at in range(0, window.size, CHUNK):
                yield self.element.decode(window[at : at + CHUNK])

    def in_any_order(self) -> "Tensor":
        """The same elements in the order that reads fastest."""
        if isinstance(self.source, Strided):
            return Tensor(self.element, (self.count,), self.source.in_storage_order())
        return self

    def identity(self) -> object:
        """Equal for tied tensors, which are the same elements under two names."""
        return (self.in_any_order().source, self.count, self.element.name) if self.count else object()


@dataclass(frozen=True)
class Checksum:
    """The CRC-32 that a zip records for a stretch of its bytes."""

    file: File
    offset: int
    size: int
    crc: int


@dataclass
class Checkpoint:
    where: str
    kind: str
    tensors: dict[str, Tensor] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    missing: list[Path] = field(default_factory=list)
    """Shards that should be there and are not."""
    checksums: list[Checksum] = field(default_factory=list)
    state: str = "weights"

    def add(self, name: str, tensor: Tensor) -> None:
        if len(self.tensors) >= MAX_TENSORS:
            raise past_limit(self.where, f"{MAX_TENSORS:,} tensors")
        if len(name) > MAX_NAME_LENGTH:
            raise past_limit(self.where, f"{MAX_NAME_LENGTH:,} characters in a name")
        while name in self.tensors:  # {"a.b": x, "a": {"b": y}} holds two tensors
            name = f"{name}#{len(self.tensors)}"
        self.tensors[name] = tensor

    def skip(self, name: str, what: str) -> None:
        self.findings.append(Finding("warning", name, f"skipped {what[:200]}"))

    def note(self, message: str) -> None:
        self.findings.append(Finding("note", "", message))


def past_limit(where: object, limit: str) -> WorkbenchError:
    return WorkbenchError(f"past the limit of {limit}", where=where, fix="Is it really a checkpoint?")


def sizes(value: Any) -> tuple[int, ...]:
    """A shape or strides from a header, which may say anything."""
    if not isinstance(value, list | tuple) or len(value) > MAX_DIMENSIONS:
        raise ValueError(f"a shape is not a list of at most {MAX_DIMENSIONS} sizes")
    if not all(type(size) is int and 0 <= size < 2**63 for size in value):
        raise ValueError("a size or offset is negative, too large or not a whole number")
    return tuple(value)


_NUMBER = re.compile(r"[0-9]+")
_ADAPTER_NAME = re.compile(r"(\.modules_to_save)?\.default\b((?<=magnitude_vector\.default)\.weight)?")


def as_peft_saves(name: str) -> str:
    """A live adapter's tensors carry its name, which PEFT's files leave out."""
    return _ADAPTER_NAME.sub("", name)


def natural(name: str) -> str:
    """A sort key that puts layer 2 before layer 10."""
    return _NUMBER.sub(lambda match: match[0].zfill(12), name)
