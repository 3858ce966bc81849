"""Name the files in a run's folder, and find a run by its name."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

from workbench.errors import WorkbenchError, nearest

FORMAT_VERSION = 1
"""The format of the run folders that this version writes, and the newest that it reads."""

StepChoice: TypeAlias = int | Literal["best"]
"""One of a run's steps, as `--step` names it."""

T = TypeVar("T")


def read_json(path: Path, convert: Callable[[Any], T]) -> T:
    """Parse a JSON file and return what `convert` makes of it.

    The file is reported as damaged if it does not parse, or if `convert` trips over its shape.
    """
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
    """Map N to each path in `folder` that is named PREFIX followed by N, in the order of N."""
    found = []
    for path in folder.glob(f"{prefix}*"):
        number = path.name.removeprefix(prefix)
        if number.isdecimal():
            found.append((int(number), path))
    return dict(sorted(found))


@dataclass(frozen=True)
class Attempt:
    """The folder of one launch or resume of a run, `runs/NAME/attempts/K`. Each file has one writer."""

    path: Path

    @property
    def run(self) -> "Run":
        """The run that the attempt belongs to."""
        return Run(self.path.parent.parent)

    @property
    def number(self) -> int:
        """1 for the first launch, and one more for each resume."""
        return int(self.path.name)

    @property
    def job(self) -> Path:
        """The file of the `Job`: all that the workers need to know, fixed at the launch."""
        return self.path / "job.json"

    @property
    def outcome(self) -> Path:
        """The file of the `Outcome`, which exists once the attempt has ended."""
        return self.path / "outcome.json"

    @property
    def records(self) -> Path:
        """The file with a line for each step, evaluation, checkpoint and served request."""
        return self.path / "records.jsonl"

    @property
    def parameters(self) -> Path:
        """The file of parameter statistics: a line that names the tensors, then one for each measurement."""
        return self.path / "parameters.jsonl"

    @property
    def rows(self) -> Path:
        """The file that lists each step's data rows, with the loss of each."""
        return self.path / "rows.jsonl"

    @property
    def samples(self) -> Path:
        """The file of prompts and the completions that the model wrote for them."""
        return self.path / "samples.jsonl"

    def system(self, node: int) -> Path:
        """Return the file of a node's processor, memory and GPU readings."""
        return self.path / f"node-{node}.system.jsonl"

    def request(self, what: Literal["stop", "kill"]) -> Path:
        """Return the empty file that asks the run to end: `stop` saves after this step, `kill` does not."""
        return self.path / f"{what}.request"

    @property
    def inbox(self) -> Path:
        """The folder where requests other than stop and kill wait, a file each, until the run takes them."""
        return self.path / "requests"

    def heartbeat(self, node: int) -> Path:
        """Return the file of a node's `Heartbeat`."""
        return self.path / f"node-{node}.heartbeat.json"

    def progress(self, node: int) -> Path:
        """Return the file that a node's workers rewrite whenever they get something done.

        Its age reveals a stall. It is empty unless the workers are saving.
        """
        return self.path / f"node-{node}.progress"

    def node_log(self, node: int) -> Path:
        """Return the file of what a node's supervisor, and torchrun if it is used, printed."""
        return self.path / f"node-{node}.log"

    def stack(self, rank: int) -> Path:
        """Return the file that gets a rank's Python stack when the run stalls."""
        return self.path / f"rank-{rank}.stack"

    def death(self, rank: int) -> Path:
        """Return the file of the `Outcome` that torchrun's agent writes for a rank that died in silence."""
        return self.path / f"rank-{rank}.death.json"

    def log(self, rank: int) -> Path:
        """Return the file of what a rank printed."""
        return self.path / f"rank-{rank}.log"

    def failure(self, rank: int) -> Path:
        """Return the file of the `Outcome` that a rank writes itself when it raises an exception."""
        return self.path / f"rank-{rank}.error.json"


@dataclass(frozen=True)
class Run:
    """The folder of a training run, `runs/NAME`. It need not exist."""

    path: Path

    @property
    def name(self) -> str:
        """The run's name, which is its folder's."""
        return self.path.name

    @property
    def marker(self) -> Path:
        """The file that makes the folder a run. It holds the format and the time of creation."""
        return self.path / "run.json"

    @property
    def deepspeed_json(self) -> Path:
        """The DeepSpeed config of the newest attempt."""
        return self.path / "deepspeed.json"

    @property
    def self_check(self) -> Path:
        """The file of the `RunCheck`, which exists once the workers have checked their models."""
        return self.path / "self-check.json"

    @property
    def stage_file(self) -> Path:
        """The file that names the run's stage in wb.yaml. Only a stage of a pipeline has one."""
        return self.path / "stage.json"

    @property
    def rerun_marker(self) -> Path:
        """An empty file in a run that `wb blame --verify` trained. Such a run is never `latest`."""
        return self.path / "rerun"

    @property
    def model(self) -> Path:
        """The folder of the trained model, which exists once the run has finished."""
        return self.path / "model"

    @property
    def ema_model(self) -> Path:
        """The folder of the weights' moving average, if the run has finished and kept one."""
        return self.path / "model-ema"

    @property
    def replay(self) -> Path:
        """The folder with what `wb doctor` needs to repeat the step on which the run failed."""
        return self.path / "replay"

    @property
    def checkpoint_folder(self) -> Path:
        """The folder that holds all of the run's checkpoints."""
        return self.path / "checkpoints"

    def checkpoint(self, step: int) -> Path:
        """Return the folder of a step's checkpoint, whether or not it exists."""
        return self.checkpoint_folder / f"step-{step}"

    def checkpoints(self) -> dict[int, Path]:
        """Map each step to its checkpoint, oldest first. One that is still being written is not listed."""
        return _numbered(self.checkpoint_folder, "step-")

    @property
    def weights_folder(self) -> Path:
        """The folder that holds the steps which are kept without the optimizer's state, such as the best."""
        return self.path / "weights"

    def weights(self, step: int) -> Path:
        """Return the folder of a step's weights alone, laid out like `model`, whether or not it exists."""
        return self.weights_folder / f"step-{step}"

    def kept_weights(self) -> dict[int, Path]:
        """Map each step that is kept as weights alone to its folder, oldest first."""
        return _numbered(self.weights_folder, "step-")

    @property
    def evaluation_folder(self) -> Path:
        """The folder with a file of held-out rows for each evaluation."""
        return self.path / "evaluations"

    def evaluation(self, step: int) -> Path:
        """Return the file of the held-out rows as evaluated after `step`, whether or not it exists."""
        return self.evaluation_folder / f"step-{step}.jsonl"

    def attempts(self) -> list[Attempt]:
        """List the attempts, oldest first."""
        folders = _numbered(self.path / "attempts", "").values()
        return [attempt for attempt in map(Attempt, folders) if attempt.job.is_file()]

    def created(self) -> float:
        """Return when the run was made, in seconds since the epoch. Refuse a format that is too new."""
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
    """List the runs in `folder`, oldest first. Those that cannot be dated come before the others."""

    def created(run: Run) -> float:
        try:
            return run.created()
        except (WorkbenchError, OSError):
            return 0.0

    runs = [Run(marker.parent) for marker in folder.glob("[!.]*/run.json")]
    return sorted(runs, key=lambda run: (created(run), run.name))


def lookup_run(reference: str, folder: Path) -> Run | None:
    """Return the run that `reference` means, if any: a name in `folder`, the path of a run, or `latest`."""
    if reference == "latest":
        runs = [run for run in list_runs(folder) if not run.rerun_marker.exists()]
        return runs[-1] if runs else None
    is_path = "/" in reference or reference in ("", ".", "..")
    candidates = [Path(reference)] if is_path else [folder / reference, Path(reference)]
    for path in candidates:
        if os.path.isfile(Run(path).marker):  # unlike Path.is_file, it does not raise on an overlong name
            return Run(path.resolve())
    return None


def find_run(reference: str, folder: Path) -> Run:
    """Like `lookup_run`, but raise an error with a suggestion if there is no such run."""
    if run := lookup_run(reference, folder):
        return run
    names = [run.name for run in list_runs(folder)]
    if not names:
        fix = "Start one with `wb train`, or give the path of a run's folder."
    elif match := nearest(reference, names):
        fix = f"Did you mean {match}?"
    else:
        fix = "`wb runs list` shows the runs."
    raise WorkbenchError(f"no run {reference!r}", where=folder, fix=fix)
