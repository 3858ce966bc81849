"""Finds and deletes what a project's token cache holds for no run.

Every change of the data, the tokenizer or wb itself makes a new entry, and leaves the old one behind.
"""

import fcntl
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from workbench.data.store import FACTS_FILE
from workbench.errors import WorkbenchError
from workbench.runs.layout import list_runs
from workbench.runs.removal import erase, set_aside
from workbench.runs.sizes import DiskUsage

# The key that names a store, its lock and its unfinished copies; or a tokenizer's file.
_KEY = re.compile(r"(?<![0-9a-f])[0-9a-f]{32}(?![0-9a-f])")


def _keys_of_runs(root: Path) -> set[str]:
    """Search the jobs as text, so that one that is damaged or of a newer format keeps its tokens too."""
    keys: set[str] = set()
    for run in list_runs(root / "runs"):
        for attempt in run.attempts():
            with suppress(FileNotFoundError):
                keys.update(_KEY.findall(attempt.job.read_text(errors="replace")))
    return keys


def _claim(folder: Path, key: str, locks: ExitStack) -> bool:
    """Lock a store against its writer and its readers. Return False if a process has it."""
    try:
        if (lock := folder / f"{key}.lock").exists():
            locks.enter_context(FileLock(lock, timeout=0))
        with suppress(FileNotFoundError, NotADirectoryError):
            facts = locks.enter_context((folder / key / FACTS_FILE).open("r+b"))
            fcntl.flock(facts, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (Timeout, BlockingIOError):
        return False
    return True


def _unused(root: Path) -> Iterator[list[Path]]:
    """Yield the paths of each unused entry, and hold its locks until the next is asked for."""
    folder = root / ".wb" / "tokens"
    if folder.is_symlink() or folder.parent.is_symlink():
        message = "lies behind a link, so the runs of other projects may use it too"
        raise WorkbenchError(message, where=folder, fix="Delete the folder's contents while no run is live.")
    entries: dict[str, list[Path]] = {}
    for path in sorted(folder.glob("*")):
        if found := _KEY.search(path.name):
            entries.setdefault(found[0], []).append(path)
    used = _keys_of_runs(root)
    tokenizers = [key for key in entries if folder / f"{key}.json" in entries[key]]
    is_any_open = False
    for key in sorted(entries.keys() - {*tokenizers}):
        with ExitStack() as locks:
            if not _claim(folder, key, locks):
                is_any_open = True
            elif key not in used:
                yield entries[key]
    # A launch that has not made its run yet holds its stores open, but not its tokenizer's file.
    if not is_any_open:
        yield from (entries[key] for key in tokenizers if key not in used)


def unused_paths(root: Path) -> list[Path]:
    """List the files and folders of the entries that no run of the project names, and no process has open."""
    return [path for paths in _unused(root) for path in paths]


def clear(root: Path, agreed: list[Path]) -> int:
    """Delete those of `agreed` that are still unused, and return how many bytes that frees."""
    hidden = []
    for paths in _unused(root):
        hidden += [path if path.name.startswith(".") else set_aside(path) for path in paths if path in agreed]
    freed = DiskUsage.of(hidden).unshared_size
    erase(hidden)
    return freed
