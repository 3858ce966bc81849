"""The worker processes of one node: started directly on one host, and by torchrun on several."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from workbench.launch.cluster import interface_towards
from workbench.runs.job import Job
from workbench.runs.layout import Attempt

# -P: a file such as `random.py` in the user's folder must not be imported in place of a library.
PYTHON_MODULE = [sys.executable, "-P", "-m"]


def _environment(nproc: int, device: str, node: int) -> dict[str, str]:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    defaults = {
        "OMP_NUM_THREADS": str(max(min(usable, psutil.cpu_count(logical=False) or usable) // nproc, 1)),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "THP_MEM_ALLOC_ENABLE": "1",  # torch asks for huge pages, which are quicker to fault in
    }
    fixed = {
        "WB_NODE": str(node),
        "DS_ACCELERATOR": device,
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8:backslashreplace",
    }
    return defaults | dict(os.environ) | fixed


def local_environment(rank: int, world_size: int, device: str, store: Path) -> dict[str, str]:
    # A file as the meeting point and loopback for the traffic. torchrun would listen on every interface.
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return _environment(world_size, device, 0) | {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "WB_STORE": str(store),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }


class Ranks:
    def __init__(self, attempt: Attempt, job: Job, node: int) -> None:
        self.attempt, self.job, self.node = attempt, job, node
        self.nproc: int = job.plan["world_size"] // job.nodes
        self.children: list[subprocess.Popen[bytes]] = []
        self._under_torchrun: dict[int, psutil.Process] = {}

    def start(self, scratch: Path) -> None:
        worker = [*PYTHON_MODULE, "workbench.worker", str(self.attempt.path)]
        device = self.job.plan["device"]
        if self.job.nodes == 1:
            for rank in range(self.nproc):
                env = local_environment(rank, self.nproc, device, scratch / "store")
                self._spawn(worker, env, self.attempt.log(rank))
            return
        cluster = self.job.cluster
        env = _environment(self.nproc, device, self.node) | {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1"}
        if interface := interface_towards(cluster["host"]):
            env.setdefault("GLOO_SOCKET_IFNAME", interface)
        options = {
            "nnodes": self.job.nodes,
            "node-rank": self.node,
            "nproc-per-node": self.nproc,
            "master-addr": cluster["host"],
            "master-port": cluster["port"],
            "log-dir": scratch,
            "signals-to-handle": "SIGHUP",  # on SIGTERM it would kill the workers in the middle of their save
        }
        torchrun = [*(f"--{name}={value}" for name, value in options.items()), "--no-python", *worker]
        agent = [*PYTHON_MODULE, "workbench.worker.process.agent", str(self.attempt.path), *torchrun]
        self._spawn(agent, env, self.attempt.node_log(self.node))

    def _spawn(self, command: list[str], env: dict[str, str], log: Path) -> None:
        with log.open("ab") as output:
            self.children.append(
                subprocess.Popen(
                    command, env=env, stdin=subprocess.PIPE, stdout=output, stderr=output, process_group=0
                )
            )

    def pids(self) -> dict[int, int]:
        """By rank."""
        if self.job.nodes == 1:
            return {rank: child.pid for rank, child in enumerate(self.children)}
        if self.children and len(self._under_torchrun) < self.nproc:
            with suppress(psutil.Error, KeyError):
                for process in psutil.Process(self.children[0].pid).children():
                    if "workbench.worker" in process.cmdline() and "--no-python" not in process.cmdline():
                        self._under_torchrun[int(process.environ()["RANK"])] = process
        return {rank: process.pid for rank, process in self._under_torchrun.items() if process.is_running()}

    def kill(self) -> None:
        """End them, and whatever they started."""
        for pid in {*self.pids().values(), *(child.pid for child in self.children)}:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
        for child in self.children:
            child.wait()
        psutil.wait_procs(list(self._under_torchrun.values()), timeout=2)
