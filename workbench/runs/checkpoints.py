"""What wb records of a checkpoint, whether one is still whole, and which are kept."""

import json
import math
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.files import remove, temporary_beside, write_text
from workbench.runs.layout import Run, read_json

MANIFEST = "wb.json"


@dataclass(frozen=True)
class Manifest:
    step: int
    world_size: int
    updates: int
    """The steps so far that were not skipped."""
    eval_loss: float | None
    files: dict[str, int]
    """Each of DeepSpeed's files, with its size."""

    def write(self, folder: Path) -> None:
        write_text(folder / MANIFEST, json.dumps(asdict(self), indent=2))

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        return read_json(folder / MANIFEST, lambda content: cls(**content))


def _file_damage(path: Path, size: int) -> str | None:
    if not path.is_file():
        return f"{path.name} is missing"
    if path.stat().st_size != size:
        return f"{path.name} has {path.stat().st_size:,} bytes, not {size:,}"
    if path.suffix == ".json":
        with suppress(WorkbenchError):
            return read_json(path, lambda _: None)
        return f"{path.name} is not JSON"
    # torch writes a checksum for each tensor, and does not look at it when it loads.
    with path.open("rb") as file, suppress(Exception), zipfile.ZipFile(file) as archive:
        if archive.testzip() is None:
            return None
    return f"{path.name} does not match its checksums"


def damage(folder: Path) -> str | None:
    """What is wrong with the checkpoint, if anything. It reads all of it."""
    try:
        files = Manifest.read(folder).files
    except (WorkbenchError, FileNotFoundError):
        return f"{MANIFEST} is missing or unreadable"
    with ThreadPoolExecutor(8) as pool:
        return next(
            filter(None, pool.map(lambda name: _file_damage(folder / name, files[name]), files)), None
        )


def point_latest_at(folder: Path) -> None:
    """DeepSpeed's own tools start from this file."""
    write_text(folder.parent / "latest", folder.name)


def best(run: Run) -> int | None:
    """The step of the checkpoint with the lowest evaluation loss."""
    losses = {}
    for step, folder in run.checkpoints().items():
        with suppress(WorkbenchError, FileNotFoundError):
            loss = Manifest.read(folder).eval_loss
            if loss is not None and math.isfinite(loss):
                losses[step] = loss
    return min(losses, key=losses.__getitem__, default=None)


def prune(run: Run, keep: int) -> None:
    checkpoints, best_step = run.checkpoints(), best(run)
    for step in list(checkpoints)[:-keep] if keep else []:
        if step != best_step:
            # Renamed first, so that a kill leaves no half-deleted checkpoint under its name.
            remove(checkpoints[step].rename(temporary_beside(checkpoints[step])))
