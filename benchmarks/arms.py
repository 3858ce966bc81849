"""One run of `wb train` or of TRL as a command of its own, and what can be seen of it from outside."""

import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import pynvml

from workbench.runs.layout import Attempt, Run


@dataclass
class Seen:
    started: float
    memory: list[tuple[float, int]]
    """By time: the resident bytes of all its processes, or the bytes that it took on its first GPU."""
    steps: list[dict[str, Any]]


class Command(NamedTuple):
    """Python's arguments for one run, its folder, and the file in which it records its steps."""

    arguments: list[str]
    folder: Path
    records: Path

    @property
    def log(self) -> Path:
        return self.folder / f"{self.records.stem}.log"

    def start(self, gpus: Sequence[str] = ()) -> psutil.Popen:
        """It sees only `gpus`, named by UUID."""
        env = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "USE_HUB_KERNELS": "NO"}
        with self.log.open("w") as log:
            return psutil.Popen(
                [sys.executable, *self.arguments], cwd=self.folder, env=env, stdout=log, stderr=log
            )

    def steps(self) -> list[dict[str, Any]]:
        """The steps that it has finished."""
        whole_lines = self.records.read_text().split("\n")[:-1] if self.records.exists() else []
        return [record for record in map(json.loads, whole_lines) if record["kind"] == "step"]


def wb_command(folder: Path, settings: list[str]) -> Command:
    """As a first run, with no tokens in the cache."""
    for remains in ("runs", ".wb"):
        shutil.rmtree(folder / remains, ignore_errors=True)
    arguments = ["-m", "workbench", "train", "--name", "a", *(f"--set={setting}" for setting in settings)]
    return Command(arguments, folder, Attempt(folder / "runs/a/attempts/1").records)


def trl_command(folder: Path, job: dict[str, Any]) -> Command:
    (folder / "job.json").write_text(json.dumps(job))
    (folder / "trl.jsonl").unlink(missing_ok=True)
    arguments = [str(Path(__file__).resolve().with_name("trl_arm.py")), str(folder / "job.json")]
    return Command(arguments, folder, folder / "trl.jsonl")


def _used_on(gpu: str) -> int:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(gpu)).used


def _watch(command: Command, gpus: Sequence[str], is_done: Callable[[], bool] = bool) -> Seen:
    """Run the command to its end, or kill it once `is_done`."""
    before, memory, started = _used_on(gpus[0]) if gpus else 0, [], time.time()
    process = command.start(gpus)
    for tick in count():
        if process.poll() is not None:
            break
        with suppress(psutil.Error):
            if tick % 10 == 0:  # listing processes takes time from the run
                family = [process, *process.children(recursive=True)]
            size = _used_on(gpus[0]) - before if gpus else sum(member.memory_info().rss for member in family)
            memory.append((time.time(), size))
            if tick % 10 == 0 and is_done():
                for member in family:
                    member.kill()
                psutil.wait_procs(family, timeout=3)
                return Seen(started, memory, command.steps())
        time.sleep(0.1)
    if process.returncode:
        sys.exit(command.log.read_text()[-3000:])
    return Seen(started, memory, command.steps())


def run_wb(folder: Path, settings: list[str], gpus: Sequence[str] = ()) -> Seen:
    def is_saving() -> bool:  # on a GPU, writing the checkpoint would take longer than all the steps
        return bool(gpus) and any(Run(folder / "runs/a").checkpoint_folder.glob(".saving.tmp"))

    return _watch(wb_command(folder, settings), gpus, is_saving)


def run_trl(folder: Path, job: dict[str, Any], gpus: Sequence[str]) -> Seen:
    return _watch(trl_command(folder, job), gpus)
