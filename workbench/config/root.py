"""Finds the project's folder.

This module does not import the schema, which takes a quarter of a second, so that commands which need no
settings start quickly.
"""

from pathlib import Path

FILE_NAME = "wb.yaml"


def find_root() -> Path | None:
    """Return the nearest folder at or above the current one that holds wb.yaml, or None."""
    here = Path.cwd()
    for folder in (here, *here.parents):
        if (folder / FILE_NAME).is_file():
            return folder
    return None


def runs_folder() -> Path:
    """Return the folder that holds the runs. wb.yaml is not read, so a typo there never hides a run."""
    return (find_root() or Path.cwd()) / "runs"
