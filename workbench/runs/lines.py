"""Files that one process appends to while others read."""

import json
import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic_core import from_json

CHUNK_BYTES = 1 << 20


def append(path: Path, *records: dict[str, Any]) -> None:
    # Python's JSON keeps NaN and Infinity, which must stay apart from a missing value.
    with path.open("a") as file:
        file.writelines(json.dumps(record, separators=(",", ":")) + "\n" for record in records)


def parse(line: bytes) -> dict[str, Any]:
    """A damaged line is an empty record: it must not hide the rest of the run."""
    try:
        # from_json is five times as fast, but refuses the lone surrogates of a file name that is not UTF-8.
        record = json.loads(line) if b"\\ud" in line else from_json(line)
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


@contextmanager
def mapped(path: Path) -> Iterator[mmap.mmap | bytes]:
    """A file's content, read only where it is looked at. A missing file is empty."""
    try:
        with path.open("rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (FileNotFoundError, ValueError):  # ValueError: the file is empty
        yield b""
    else:
        with content:
            yield content


def last_lines(path: Path, count: int) -> list[bytes]:
    """The last whole lines, without reading what comes before them."""
    with mapped(path) as content:
        start = end = content.rfind(b"\n")
        for _ in range(count):
            start = content.rfind(b"\n", 0, max(start, 0))
        return content[start + 1 : end + 1].split(b"\n")[:-1]


class Tail:
    """Returns each whole line once. It polls, since inotify misses what other hosts write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0

    def read(self) -> Iterator[bytes]:
        with suppress(FileNotFoundError), self.path.open("rb", CHUNK_BYTES) as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._offset += len(line)
                yield line
