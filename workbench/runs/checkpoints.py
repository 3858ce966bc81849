"""Record what a checkpoint holds, check that it is intact, and delete the ones that are not to be kept."""

import json
import math
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.files import write_text
from workbench.runs.best import discard, steps_to_keep
from workbench.runs.evaluations import best_key, read_evaluations
from workbench.runs.job import Job
from workbench.runs.layout import Run, read_json

MANIFEST = "wb.json"


@dataclass(frozen=True)
class Manifest:
    """wb's own record in a checkpoint's folder, beside DeepSpeed's files."""

    step: int
    world_size: int
    """The number of ranks that saved it."""
    updates: int
    """The optimizer updates applied so far. A skipped step applies none."""
    eval_loss: float | None
    """The evaluation loss at this step, if there was an evaluation."""
    files: dict[str, int]
    """The name of each other file in the folder, with its size in bytes."""

    def write(self, folder: Path) -> None:
        """Write the manifest into the checkpoint's folder."""
        write_text(folder / MANIFEST, json.dumps(asdict(self), indent=2))

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """Read the manifest of the checkpoint in `folder`."""
        return read_json(folder / MANIFEST, lambda content: cls(**content))


def _is_json(path: Path) -> bool:
    try:
        read_json(path, lambda content: content)
    except WorkbenchError:
        return False
    return True


def _matches_checksums(path: Path) -> bool:
    # A file from torch.save is a zip archive with a CRC for each tensor, which torch.load does not check.
    # zipfile raises many kinds of exception on a damaged archive.
    with path.open("rb") as file, suppress(Exception), zipfile.ZipFile(file) as archive:
        return archive.testzip() is None
    return False


def _file_damage(path: Path, size: int, in_full: bool) -> str | None:
    if not path.is_file():
        return f"{path.name} is missing"
    if path.stat().st_size != size:
        return f"{path.name} has {path.stat().st_size:,} bytes, not {size:,}"
    if path.suffix == ".json":
        return None if _is_json(path) else f"{path.name} is not JSON"
    return None if not in_full or _matches_checksums(path) else f"{path.name} does not match its checksums"


def damage(folder: Path, in_full: bool = True) -> str | None:
    """Say what is wrong with the checkpoint in `folder`, or return None.

    This reads every byte of it. Without `in_full`, the files of tensors are checked only for their sizes.
    """
    try:
        files = Manifest.read(folder).files
    except (WorkbenchError, FileNotFoundError):
        return f"{MANIFEST} is missing or unreadable"
    with ThreadPoolExecutor(8) as pool:
        problems = pool.map(lambda name: _file_damage(folder / name, files[name], in_full), files)
        return next((problem for problem in problems if problem), None)


def point_latest_at(folder: Path) -> None:
    """Name this checkpoint in the `latest` file, from which DeepSpeed's own tools start."""
    write_text(folder.parent / "latest", folder.name)


def best(run: Run) -> int | None:
    """Return the step of the checkpoint with the lowest evaluation loss, if any has a finite one."""
    losses = {}
    for step, folder in run.checkpoints().items():
        with suppress(WorkbenchError, FileNotFoundError):
            loss = Manifest.read(folder).eval_loss
            if loss is not None and math.isfinite(loss):
                losses[step] = loss
    return min(losses, key=lambda step: losses[step], default=None)


def prune(run: Run, keep: int) -> None:
    """Delete all checkpoints but the newest `keep` and the best, and the weights of former best steps.

    With `keep` 0, delete no checkpoint.
    """
    key = best_key(Job.read(run.attempts()[-1]).settings)
    needed = steps_to_keep(run, read_evaluations(run), key)
    checkpoints = run.checkpoints()
    for step, folder in run.kept_weights().items():
        if step not in needed or step in checkpoints:
            discard(folder)
    with suppress(OSError):  # unless it is missing, or still holds a step
        run.weights_folder.rmdir()
    if not keep:
        return
    lowest_loss = best(run) if key == "eval_loss" else None
    for step in list(checkpoints)[:-keep]:
        if step not in needed and step != lowest_loss:
            discard(checkpoints[step])
