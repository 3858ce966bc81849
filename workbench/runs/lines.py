"""Files that one process appends to while others read."""

import json
import mmap
from contextlib import suppress
from pathlib import Path
from typing import Any


def append(path: Path, *records: dict[str, Any]) -> None:
    # Python's JSON keeps NaN and Infinity, which must stay apart from a missing value.
    with path.open("a") as file:
        file.writelines(json.dumps(record, separators=(",", ":")) + "\n" for record in records)


def parse(line: bytes) -> dict[str, Any]:
    """A damaged line is an empty record: it must not hide the rest of the run."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


def last_lines(path: Path, count: int) -> list[bytes]:
    """The last whole lines, without reading what comes before them."""
    with (
        suppress(FileNotFoundError, ValueError),  # ValueError: the file is empty
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        start = end = content.rfind(b"\n")
        for _ in range(count):
            start = content.rfind(b"\n", 0, max(start, 0))
        return content[start + 1 : end + 1].split(b"\n")[:-1]
    return []


class Tail:
    """Returns each whole line once. It polls, since inotify misses what other hosts write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0

    def read(self) -> list[bytes]:
        try:
            with self.path.open("rb") as file:
                file.seek(self._offset)
                *lines, unfinished = file.read().split(b"\n")
                self._offset = file.tell() - len(unfinished)
        except FileNotFoundError:
            return []
        return lines
