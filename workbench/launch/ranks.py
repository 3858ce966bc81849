"""The worker processes of one host."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from workbench.runs.layout import Attempt


def environment(rank: int, world_size: int, device: str, rendezvous: Path) -> dict[str, str]:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    defaults = {
        "OMP_NUM_THREADS": str(max(min(usable, psutil.cpu_count(logical=False) or usable) // world_size, 1)),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }
    # A file as the meeting point and loopback for the traffic: no port to clash on, none open to others.
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    fixed = {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "WB_RENDEZVOUS": f"file://{rendezvous}",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "DS_ACCELERATOR": device,
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8:backslashreplace",
    }
    return defaults | dict(os.environ) | fixed


def start_worker(attempt: Attempt, rank: int, env: dict[str, str]) -> subprocess.Popen[bytes]:
    with attempt.log(rank).open("ab") as log:
        # Nothing is written to stdin. It closes when the supervisor dies, which the worker watches for.
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "workbench.worker", str(attempt.path)],
            env=env,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            process_group=0,
        )


def kill_worker(worker: subprocess.Popen[bytes]) -> None:
    """End it and whatever it started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(worker.pid, signal.SIGKILL)
    worker.wait()
