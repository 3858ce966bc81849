"""Find the files of a run's held-out rows, and say what the evals view wants and has loaded of them."""

from dataclasses import dataclass, field
from pathlib import Path

from workbench.runs.curves import Curves
from workbench.views.held_out import ListedRow, RowListing


@dataclass(frozen=True)
class RowsFile:
    """One evaluation's file. A resume may write it anew, which changes `modified`."""

    step: int
    path: Path
    modified: int


def files_of(run: Curves) -> dict[int, Path]:
    """Map each of the run's evaluated steps to the file of its rows, if it has one."""
    files: dict[int, Path] = run.cached("evaluation files", run.reader.evaluation_files)
    return files


def file_until(run: Curves, step: float) -> RowsFile | None:
    """Return the run's last evaluation up to `step` that has its rows."""
    for each, path in reversed(files_of(run).items()):
        if each <= step:
            try:
                return RowsFile(each, path, path.stat().st_mtime_ns)
            except OSError:  # it was deleted since it was listed
                continue
    return None


@dataclass(frozen=True)
class Wanted:
    """All that the list of rows depends on."""

    file: RowsFile
    against: RowsFile | None
    against_name: str
    measures: tuple[str, ...]
    search: str


@dataclass(frozen=True)
class Loaded:
    """What the thread made of a `Wanted`: a listing with the rows that match the search, or an error."""

    wanted: Wanted
    listing: RowListing | None = None
    rows: list[ListedRow] = field(default_factory=list)
    error: str = ""
