"""Where things are in a run's folder, and how a run is found by name."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from workbench.errors import WorkbenchError, nearest

FORMAT_VERSION = 1

T = TypeVar("T")


def read_json(path: Path, convert: Callable[[Any], T]) -> T:
    try:
        return convert(json.loads(path.read_bytes()))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise WorkbenchError("damaged", where=path, fix="Restore it from a copy.") from None


def read_json_if_intact(path: Path, convert: Callable[[Any], T]) -> T | None:
    """Like `read_json`, but return None if the file is damaged. Use it for a file that a run can do without.

    A power cut can leave any file that was written shortly before it empty, truncated or full of zeros.
    """
    try:
        return read_json(path, convert)
    except WorkbenchError:
        return None


def _numbered(folder: Path, prefix: str) -> dict[int, Path]:
    found = {path.name.removeprefix(prefix): path for path in folder.glob(f"{prefix}*")}
    return dict(sorted((int(number), path) for number, path in found.items() if number.isdecimal()))


@dataclass(frozen=True)
class Attempt:
    """One launch of a run. Each of its files has one writer."""

    path: Path

    @property
    def run(self) -> "Run":
        return Run(self.path.parent.parent)

    @property
    def job(self) -> Path:
        return self.path / "job.json"

    @property
    def number(self) -> int:
        return int(self.path.name)

    @property
    def outcome(self) -> Path:
        return self.path / "outcome.json"

    @property
    def records(self) -> Path:
        return self.path / "records.jsonl"

    @property
    def parameters(self) -> Path:
        return self.path / "parameters.jsonl"

    @property
    def rows(self) -> Path:
        return self.path / "rows.jsonl"

    @property
    def samples(self) -> Path:
        return self.path / "samples.jsonl"

    def system(self, node: int) -> Path:
        return self.path / f"node-{node}.system.jsonl"

    def request(self, what: Literal["stop", "kill"]) -> Path:
        """An empty file. `stop` saves and ends after this step; `kill` ends at once."""
        return self.path / f"{what}.request"

    @property
    def inbox(self) -> Path:
        """A file for each other request, until the run takes it."""
        return self.path / "requests"

    def heartbeat(self, node: int) -> Path:
        return self.path / f"node-{node}.heartbeat.json"

    def progress(self, node: int) -> Path:
        """Rewritten whenever the node's workers get something done. It is empty unless they are saving."""
        return self.path / f"node-{node}.progress"

    def node_log(self, node: int) -> Path:
        return self.path / f"node-{node}.log"

    def stack(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.stack"

    def death(self, rank: int) -> Path:
        """How a rank ended that could not say so itself."""
        return self.path / f"rank-{rank}.death.json"

    def log(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.log"

    def failure(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.error.json"


@dataclass(frozen=True)
class Run:
    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def marker(self) -> Path:
        return self.path / "run.json"

    @property
    def deepspeed_json(self) -> Path:
        return self.path / "deepspeed.json"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def replay(self) -> Path:
        """What `wb doctor` needs to repeat the step on which the run failed."""
        return self.path / "replay"

    @property
    def checkpoint_folder(self) -> Path:
        return self.path / "checkpoints"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoint_folder / f"step-{step}"

    def checkpoints(self) -> dict[int, Path]:
        """Whole checkpoints by step, oldest first."""
        return _numbered(self.checkpoint_folder, "step-")

    def attempts(self) -> list[Attempt]:
        folders = _numbered(self.path / "attempts", "").values()
        return [attempt for attempt in map(Attempt, folders) if attempt.job.is_file()]

    def created(self) -> float:
        """When, in seconds since the epoch. Refuses a folder that this version cannot read."""
        try:
            version, created = read_json(self.marker, lambda run: (int(run["format"]), float(run["created"])))
        except WorkbenchError:
            # The first job is written a moment before run.json, so it can date a run whose marker is damaged.
            attempts = self.attempts()
            if not attempts:
                raise
            return attempts[0].job.stat().st_mtime
        if version > FORMAT_VERSION:
            raise WorkbenchError(
                f"format {version} is newer than this wb", where=self.marker, fix="Upgrade wb."
            )
        return created


def list_runs(folder: Path) -> list[Run]:
    """Oldest first. A run that cannot be read comes before the others."""

    def created(run: Run) -> float:
        try:
            return run.created()
        except (WorkbenchError, OSError):
            return 0.0

    runs = [Run(marker.parent) for marker in folder.glob("[!.]*/run.json")]
    return sorted(runs, key=lambda run: (created(run), run.name))


def lookup_run(reference: str, folder: Path) -> Run | None:
    """The run that `reference` means: a name in `folder`, the path of a run, or `latest`."""
    if reference == "latest":
        return next(reversed(list_runs(folder)), None)
    is_path = "/" in reference or reference in ("", ".", "..")
    candidates = [Path(reference)] if is_path else [folder / reference, Path(reference)]
    return next((Run(path.resolve()) for path in candidates if os.path.isfile(Run(path).marker)), None)


def find_run(reference: str, folder: Path) -> Run:
    if run := lookup_run(reference, folder):
        return run
    names = [run.name for run in list_runs(folder)]
    if not names:
        fix = "Start one with `wb train`, or give the path of a run's folder."
    else:
        match = nearest(reference, names)
        fix = f"Did you mean {match}?" if match else "`wb runs list` shows the runs."
    raise WorkbenchError(f"no run {reference!r}", where=folder, fix=fix)
