"""Measure the disk space that folders take, and what deleting them would free.

A fork shares its first checkpoint with the earlier run through hard links, so files are counted by inode.
A symbolic link is never followed.
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from stat import S_ISDIR, S_ISLNK

from workbench.runs.layout import Run

Inode = tuple[int, int]
"""A device's number and an inode's, which together identify a file under all of its names."""


@dataclass
class DiskUsage:
    """The files at and under some paths."""

    files: dict[Inode, os.stat_result] = field(default_factory=dict)
    names: Counter[Inode] = field(default_factory=Counter)
    """How many of each file's names were met."""
    links: list[Path] = field(default_factory=list)
    """The symbolic links that were met."""

    @classmethod
    def of(cls, paths: Iterable[Path]) -> "DiskUsage":
        """Measure `paths`, none of which may lie inside another. What vanishes meanwhile is left out."""
        usage = cls()
        for path, status in _walk(map(str, paths)):
            if S_ISLNK(status.st_mode):
                usage.links.append(Path(path))
            else:
                inode = (status.st_dev, status.st_ino)
                usage.files[inode] = status
                usage.names[inode] += 1
        return usage

    @property
    def size(self) -> int:
        """The bytes in all the files, each counted once."""
        return sum(status.st_size for status in self.files.values())

    @property
    def unshared_size(self) -> int:
        """The bytes that deleting the paths would free: those of the files that have no name elsewhere."""
        return sum(
            status.st_size for inode, status in self.files.items() if self.names[inode] >= status.st_nlink
        )


def joint_size(usages: Iterable[DiskUsage]) -> int:
    """Return the bytes that all of these take together. A file that several share is counted once."""
    return sum({inode: status.st_size for usage in usages for inode, status in usage.files.items()}.values())


def saved_size(run: Run) -> int:
    """Return the bytes of a run's models and checkpoints. Unlike its logs, they do not grow after its end."""
    return DiskUsage.of([run.model, run.ema_model, run.weights_folder, run.checkpoint_folder]).size


def _walk(paths: Iterable[str]) -> Iterator[tuple[str, os.stat_result]]:
    """Yield everything but folders, with its status."""
    pending = list(paths)
    while pending:
        path = pending.pop()
        with suppress(OSError):  # a live run deletes old checkpoints, and a folder may be another user's
            status = os.lstat(path)
            if S_ISDIR(status.st_mode):
                pending += [f"{path}/{name}" for name in os.listdir(path)]
            else:
                yield path, status
