"""Write and read files that one process appends lines to while others read: JSON Lines and logs.

A reader may meet a line that is half written, so a line counts only once it ends with a newline.
"""

import json
import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic_core import from_json

BATCH_BYTES = 1 << 16

FileContent = mmap.mmap | bytes


def append(path: Path, *records: dict[str, Any]) -> None:
    """Add each record to the file as one line of JSON."""
    # Python's JSON keeps NaN and Infinity, which must stay apart from a missing value.
    with path.open("a") as file:
        file.writelines(json.dumps(record, separators=(",", ":")) + "\n" for record in records)


def parse(line: bytes) -> dict[str, Any]:
    """Parse one line. A damaged line gives an empty record, so that it cannot hide the rest of the run."""
    try:
        record = from_json(line)  # several times as fast as json.loads
    except ValueError:
        record = None
        # pydantic's parser refuses the lone surrogates of a file name that is not UTF-8. Python's does not.
        with suppress(ValueError, RecursionError):
            record = json.loads(line)
    return record if isinstance(record, dict) else {}


def size_of(path: Path) -> int:
    """Return a file's size in bytes, or 0 if it cannot be had. A reader watches it to notice new lines."""
    with suppress(OSError):
        return path.stat().st_size
    return 0


@contextmanager
def mapped(path: Path) -> Iterator[FileContent]:
    """Map a file into memory, so that only the parts that are looked at are read. A missing file is empty."""
    try:
        with path.open("rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (FileNotFoundError, ValueError):  # mmap raises ValueError for an empty file
        yield b""
    else:
        with content:
            yield content


def line_at(content: FileContent, offset: int) -> tuple[int, int]:
    """Return the start and end of the line that holds this byte. The end of a half-written line is -1."""
    return content.rfind(b"\n", 0, offset) + 1, content.find(b"\n", offset)


def last_lines(path: Path, count: int) -> list[bytes]:
    """Return the last `count` complete lines of a file, without reading what comes before them."""
    with mapped(path) as content:
        start = end = content.rfind(b"\n")
        for _ in range(count):
            start = content.rfind(b"\n", 0, max(start, 0))
        return content[start + 1 : end + 1].split(b"\n")[:-1]


class Tail:
    """Follows a growing file, like `tail -f`. It is polled, since inotify misses what other hosts write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0

    def read(self) -> Iterator[list[bytes]]:
        """Yield the complete lines that are new since the last call, in batches that bound the memory."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._offset)
            while lines := file.readlines(BATCH_BYTES):
                ends_mid_line = not lines[-1].endswith(b"\n")
                if ends_mid_line:
                    lines.pop()
                self._offset += sum(map(len, lines))
                yield lines
                if ends_mid_line:
                    return
