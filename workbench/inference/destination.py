"""Where an export may go."""

import os
from pathlib import Path

from workbench.errors import WorkbenchError


def claim(name: str) -> Path:
    """The folder, if nothing is in it. Should something arrive later, the final rename fails."""
    target = Path(os.path.realpath(os.path.expanduser(name)))
    if os.path.lexists(target) and not (target.is_dir() and not any(target.iterdir())):
        raise WorkbenchError("exists, and is never overwritten", where=name or "''", fix="Name a new folder.")
    if target == Path.cwd() or target.is_mount():
        raise WorkbenchError("cannot be replaced in one step", where=name, fix="Name a new folder inside it.")
    target.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(target.parent, os.W_OK):
        raise WorkbenchError("cannot be written to", where=target.parent, fix="Name another folder.")
    return target
