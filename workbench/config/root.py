"""Where the project is. This does not import the schema, which takes a quarter of a second."""

from pathlib import Path

FILE_NAME = "wb.yaml"


def find_root() -> Path | None:
    here = Path.cwd()
    return next((folder for folder in (here, *here.parents) if (folder / FILE_NAME).is_file()), None)


def runs_folder() -> Path:
    """Found without reading wb.yaml, so that a typo there never hides a run."""
    return (find_root() or Path.cwd()) / "runs"
