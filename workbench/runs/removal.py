"""Delete runs and their checkpoints so that a kill leaves nothing half deleted under its own name.

A folder is first renamed to a hidden name, which is atomic, and only then emptied. Symbolic links are removed
and never followed.
"""

import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.files import sync, write_text
from workbench.runs.layout import Run

PRUNED_FILE = "pruned.json"
_HIDDEN_NAME = re.compile(r"\.(?P<name>.+)\.[0-9a-f]{8}\.deleting")


def set_aside(path: Path) -> Path:
    """Give a file or folder a hidden name under which it waits to be erased, and return that path."""
    return path.rename(path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.deleting"))


def leftovers(folder: Path) -> dict[Path, str]:
    """Map what was set aside in `folder`, and is not yet erased, to the name that it had."""
    matches = {path: _HIDDEN_NAME.fullmatch(path.name) for path in sorted(folder.glob(".*.deleting"))}
    return {path: match["name"] for path, match in matches.items() if match}


def erase(paths: Iterable[Path]) -> None:
    """Delete what has been set aside. If something resists, delete all the rest before raising."""
    paths = list(paths)
    sync(*{path.parent for path in paths})  # or a power cut could bring back the old name over half a folder
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)
    for path in filter(os.path.lexists, paths):
        try:
            if path.is_symlink() or not path.is_dir():
                path.unlink()
            else:
                shutil.rmtree(path)
        except OSError as error:
            fix = "Give yourself permission, or close what has its files open. Then repeat the command."
            raise WorkbenchError(
                f"only partly deleted: {error.strerror}", where=path, fix=fix, exit_code=1
            ) from None


def delete_runs(runs: Iterable[Run]) -> None:
    """Delete the runs' folders. All of them stop being runs before the first file goes."""
    erase([set_aside(run.path) for run in runs])


def mark_pruned(run: Run) -> None:
    """Record that the run's checkpoints are deleted on purpose."""
    write_text(run.path / PRUNED_FILE, json.dumps({"time": time.time()}))


def was_pruned(run: Run) -> bool:
    """Return whether `wb runs prune` has left the run without a checkpoint."""
    return (run.path / PRUNED_FILE).exists() and not run.checkpoints()


def further_training_advice(run: Run) -> str:
    """Return the sentence that tells the user how to go on from the weights of a run with no checkpoint."""
    if run.model.is_dir():
        return f"`wb train --model run:{run.name}` trains its final weights further, in a new run."
    return (
        f"`wb export {run.name} OUT` and then `wb train --model OUT` train its weights further, in a new run."
    )
