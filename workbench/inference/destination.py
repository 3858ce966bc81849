"""Checks the folder that an export is to be written to, before the slow import of torch."""

import os
from pathlib import Path

from workbench.errors import WorkbenchError


def export_folder(name: str) -> Path:
    """Return the real path of a folder that is new or empty, and create its parents.

    The export is written beside it and renamed into place. If files arrive meanwhile, that rename fails.
    """
    target = Path(os.path.realpath(os.path.expanduser(name)))
    is_empty_folder = target.is_dir() and not any(target.iterdir())
    if os.path.lexists(target) and not is_empty_folder:
        raise WorkbenchError("exists, and is never overwritten", where=name or "''", fix="Name a new folder.")
    if target == Path.cwd() or target.is_mount():
        raise WorkbenchError("cannot be replaced in one step", where=name, fix="Name a new folder inside it.")
    target.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(target.parent, os.W_OK):
        raise WorkbenchError("cannot be written to", where=target.parent, fix="Name another folder.")
    return target
