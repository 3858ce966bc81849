"""Claiming a run's folder. Making or renaming a folder is the claim, so two starts never share one."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.files import atomic, remove, write_text
from workbench.runs.job import Job
from workbench.runs.layout import FORMAT_VERSION, Attempt, Run
from workbench.runs.liveness import Heartbeat

RUN_NAME = re.compile(r"\w[\w.+=@-]*")


def _taken(path: Path) -> WorkbenchError:
    fix = f"Choose another --name, or continue it with `wb train --resume {path.name}`."
    return WorkbenchError(f"a run named {path.name} exists", where=path, fix=fix)


def check_name(folder: Path, name: str) -> None:
    if not RUN_NAME.fullmatch(name) or len(name.encode()) > 200 or name == "latest":
        raise WorkbenchError(
            f"{name[:80]!r} cannot name a run",
            where="--name",
            fix="Use up to 200 letters, digits and . _ - + = @, with no sign first. `latest` is reserved.",
        )
    if (folder / name).exists():
        raise _taken(folder / name)


def free_name(folder: Path, prefix: str) -> str:
    return next(name for number in count(1) if not os.path.lexists(folder / (name := f"{prefix}-{number}")))


def mark(run: Run) -> None:
    """From here on the folder is a run."""
    write_text(run.marker, json.dumps({"format": FORMAT_VERSION, "created": time.time()}))


@contextmanager
def new_run(folder: Path, name: str | None, prefix: str) -> Iterator[Run]:
    """Yield a run to fill, which is removed if that fails. With no name it is the first free PREFIX-N."""
    folder.mkdir(exist_ok=True)
    while True:
        run = Run(folder / (name or free_name(folder, prefix)))
        with suppress(FileExistsError):
            run.path.mkdir()
            break
        if name:
            raise _taken(run.path)
    try:
        yield run
        mark(run)
    except BaseException:
        remove(run.path)
        raise


def add_attempt(run: Run, number: int, job: Job) -> Attempt:
    """This process answers for the attempt until a supervisor takes over."""
    attempt = Attempt(run.path / "attempts" / str(number))
    try:
        with atomic(attempt.path) as temporary:
            temporary.mkdir(parents=True)
            job.write(Attempt(temporary))
            Heartbeat.now(Attempt(temporary)).write(Attempt(temporary), node=0)
    except OSError:
        if not attempt.path.exists():
            raise
        raise WorkbenchError("another command has just resumed it", where=run.name) from None
    return attempt


def sweep(run: Run, attempts: bool = True) -> None:
    """Remove what killed processes left half-written. Only for a run whose workers have ended."""
    for pattern in [".*.tmp", "checkpoints/.*.tmp", *(["attempts/*/.*.tmp"] if attempts else [])]:
        for path in run.path.glob(pattern):
            remove(path)
