"""Files that one process appends to while others read."""

import json
import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic_core import from_json

BATCH_BYTES = 1 << 16


def append(path: Path, *records: dict[str, Any]) -> None:
    # Python's JSON keeps NaN and Infinity, which must stay apart from a missing value.
    with path.open("a") as file:
        file.writelines(json.dumps(record, separators=(",", ":")) + "\n" for record in records)


def parse(line: bytes) -> dict[str, Any]:
    """A damaged line is an empty record: it must not hide the rest of the run."""
    try:
        record = from_json(line)  # five times as fast as json.loads
    except ValueError:
        record = None
        # It refuses the lone surrogates of a file name that is not UTF-8.
        with suppress(ValueError, RecursionError):
            record = json.loads(line)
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

    def read(self) -> Iterator[list[bytes]]:
        """A batch of lines at a time, so that a long file is never in memory whole."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._offset)
            is_whole = True
            while is_whole and (lines := file.readlines(BATCH_BYTES)):
                if not (is_whole := lines[-1].endswith(b"\n")):
                    lines.pop()
                self._offset += sum(map(len, lines))
                yield lines
