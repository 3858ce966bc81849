"""Create the folders of runs and of their attempts.

Making or renaming a folder is atomic even on a network file system, so it serves as the claim: of two
commands that want the same name or the same attempt, exactly one gets it.
"""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.files import atomic, remove, write_text
from workbench.runs.job import Job
from workbench.runs.layout import FORMAT_VERSION, Attempt, Run
from workbench.runs.liveness import Heartbeat

RUN_NAME = re.compile(r"\w[\w.+=@-]*")


def _name_taken(path: Path) -> WorkbenchError:
    fix = f"Choose another --name, or continue it with `wb train --resume {path.name}`."
    return WorkbenchError(f"a run named {path.name} exists", where=path, fix=fix)


def check_name(folder: Path, name: str) -> None:
    """Refuse a name that no run may have, or that is taken in `folder`. This claims nothing."""
    if not RUN_NAME.fullmatch(name) or len(name.encode()) > 200 or name == "latest":
        raise WorkbenchError(
            f"{name[:80]!r} cannot name a run",
            where="--name",
            fix="Use up to 200 letters, digits and . _ - + = @, with no sign first. `latest` is reserved.",
        )
    if (folder / name).exists():
        raise _name_taken(folder / name)


def free_name(folder: Path, prefix: str) -> str:
    """Return the first of PREFIX-1, PREFIX-2, ... that is not taken in `folder`."""
    number = 1
    while os.path.lexists(folder / f"{prefix}-{number}"):
        number += 1
    return f"{prefix}-{number}"


def write_marker(run: Run) -> None:
    """Write run.json, which makes other commands see the folder as a run."""
    write_text(run.marker, json.dumps({"format": FORMAT_VERSION, "created": time.time()}))


def _claim_folder(folder: Path, name: str | None, prefix: str) -> Run:
    folder.mkdir(exist_ok=True)
    while True:
        run = Run(folder / (name or free_name(folder, prefix)))
        try:
            run.path.mkdir()
            return run
        except FileExistsError:
            if name:
                raise _name_taken(run.path) from None
            # Another command took the free name first, so the loop tries the next.


@contextmanager
def new_run(folder: Path, name: str | None, prefix: str) -> Iterator[Run]:
    """Claim a run's folder in `folder` for the block to fill, and remove it if the block fails.

    With no `name`, the run gets the first free PREFIX-N.
    """
    run = _claim_folder(folder, name, prefix)
    try:
        yield run
        write_marker(run)
    except BaseException:
        remove(run.path)
        raise


def add_attempt(run: Run, number: int, job: Job) -> Attempt:
    """Create an attempt with its job and a first heartbeat.

    The heartbeat names the calling process, so the run does not look lost before its supervisor starts.
    """
    attempt = Attempt(run.path / "attempts" / str(number))
    try:
        with atomic(attempt.path) as temporary:
            temporary.mkdir(parents=True)
            unfinished = Attempt(temporary)
            job.write(unfinished)
            Heartbeat.now(unfinished).write(unfinished, node=0)
    except OSError:
        if not attempt.path.exists():
            raise
        raise WorkbenchError("another command has just resumed it", where=run.name) from None
    return attempt


def remove_temporary_files(run: Run, attempts: bool = True) -> None:
    """Remove the temporary files that killed processes left. Call it only once the workers have ended.

    With `attempts` false, leave the attempts' folders alone, where another supervisor may still be writing.
    """
    patterns = [".*.tmp", "checkpoints/.*.tmp", "weights/.*.tmp", "evaluations/.*.tmp"]
    if attempts:
        patterns.append("attempts/*/.*.tmp")
    for pattern in patterns:
        for path in run.path.glob(pattern):
            remove(path)
