"""Checks the folder that an export is written to, and makes it appear complete or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.files import scratch_folder, sync


@dataclass(frozen=True)
class Staging:
    """Where the steps of an export write. Both folders exist, on the disk of the export."""

    folder: Path
    """What becomes the export."""
    scratch: Path
    """For files that a step needs only meanwhile."""


def _nearest_existing(target: Path) -> Path:
    return next(parent for parent in target.parents if os.path.lexists(parent))


def export_folder(name: str) -> Path:
    """Return the real path of a folder that is new or empty, and that can be written. Nothing is created."""
    target = Path(os.path.realpath(os.path.expanduser(name)))
    is_empty_folder = target.is_dir() and not any(target.iterdir())
    if os.path.lexists(target) and not is_empty_folder:
        raise WorkbenchError("exists, and is never overwritten", where=name or "''", fix="Name a new folder.")
    if target == Path.cwd() or target.is_mount():
        raise WorkbenchError("cannot be replaced in one step", where=name, fix="Name a new folder inside it.")
    parent = _nearest_existing(target)
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise WorkbenchError("cannot be written to", where=parent, fix="Name another folder.")
    return target


@contextmanager
def staged(target: Path) -> Iterator[Staging]:
    """Yield hidden folders to write into, and rename the export to `target` if the block succeeds.

    If files have arrived in `target` meanwhile, that rename fails.
    """
    with scratch_folder(_nearest_existing(target)) as root:
        staging = Staging(root / "export", root / "scratch")
        staging.folder.mkdir()
        staging.scratch.mkdir()
        yield staging
        sync(*staging.folder.rglob("*"), staging.folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        staging.folder.replace(target)
    sync(target.parent)
