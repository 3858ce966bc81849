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
from typing import Any

import psutil
import pynvml

from workbench.runs.layout import Run
from workbench.runs.reader import RunReader


@dataclass
class Seen:
    started: float
    memory: list[tuple[float, int]]
    """By time: the resident bytes of all its processes, or the bytes that it took on its first GPU."""
    steps: list[dict[str, Any]]


def _used_on(gpu: str) -> int:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(gpu)).used


def _watch(
    command: list[str], folder: Path, gpus: Sequence[str], is_done: Callable[[], bool] = bool
) -> tuple[float, list[tuple[float, int]]]:
    """It sees only `gpus`, named by UUID. It is killed once `is_done`."""
    before, memory, started = _used_on(gpus[0]) if gpus else 0, [], time.time()
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "USE_HUB_KERNELS": "NO"}
    with (folder / "log").open("w") as log:
        process = psutil.Popen([sys.executable, *command], cwd=folder, env=env, stdout=log, stderr=log)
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
                return started, memory
        time.sleep(0.1)
    if process.returncode:
        sys.exit((folder / "log").read_text()[-3000:])
    return started, memory


def run_wb(folder: Path, settings: list[str], gpus: Sequence[str] = ()) -> Seen:
    """As a first run, with no tokens in the cache."""
    for remains in ("runs", ".wb"):
        shutil.rmtree(folder / remains, ignore_errors=True)
    command = ["-m", "workbench", "train", "--name", "a", *(f"--set={setting}" for setting in settings)]
    run = Run(folder / "runs/a")

    def is_saving() -> bool:  # on a GPU, writing the checkpoint would take longer than all the steps
        return bool(gpus) and any(run.checkpoint_folder.glob(".saving.tmp"))

    return Seen(*_watch(command, folder, gpus, is_saving), RunReader(run).metrics)


def run_trl(folder: Path, job: dict[str, Any], gpus: Sequence[str]) -> Seen:
    (folder / "job.json").write_text(json.dumps(job))
    command = [str(Path(__file__).resolve().with_name("trl_arm.py")), str(folder / "job.json")]
    return Seen(*_watch(command, folder, gpus), json.loads((folder / "trl.json").read_text()))
