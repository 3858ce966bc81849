"""Claiming a run's folder. `mkdir` is the claim, so two starts never share one."""

import json
import re
import time
from itertools import count
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.files import write_text
from workbench.runs.layout import FORMAT_VERSION, Attempt, Run


def _taken(path: Path) -> WorkbenchError:
    return WorkbenchError(f"a run named {path.name} exists", where=path, fix="Choose another --name.")


def check_name(folder: Path, name: str) -> None:
    if not re.fullmatch(r"\w[\w.+=@-]*", name) or len(name.encode()) > 200 or name == "latest":
        raise WorkbenchError(
            f"{name[:80]!r} cannot name a run",
            where="--name",
            fix="Use up to 200 letters, digits and . _ - + = @, with no sign first. `latest` is reserved.",
        )
    if (folder / name).exists():
        raise _taken(folder / name)


def create_run(folder: Path, name: str | None, prefix: str) -> Run:
    """With no name, the run is the first free of PREFIX-1, PREFIX-2, ..."""
    folder.mkdir(exist_ok=True)
    for candidate in [name] if name else (f"{prefix}-{number}" for number in count(1)):
        run = Run(folder / candidate)
        try:
            run.path.mkdir()
        except FileExistsError:
            continue
        write_text(run.marker, json.dumps({"format": FORMAT_VERSION, "created": time.time()}))
        return run
    raise _taken(run.path)


def create_attempt(run: Run, number: int) -> Attempt:
    attempt = Attempt(run.path / "attempts" / str(number))
    attempt.path.mkdir(parents=True)
    return attempt
