"""The worker processes of one node. They are started directly on one host, and by torchrun on several."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from workbench.launch.cluster import interface_towards
from workbench.launch.process.spawn import PYTHON_MODULE
from workbench.runs.job import Job
from workbench.runs.layout import Attempt

_WORKER_MODULE = "workbench.worker"


def _threads_per_rank(nproc: int) -> int:
    """Share the physical cores that this process may use among the node's ranks."""
    usable = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):  # macOS lacks it
        usable = len(os.sched_getaffinity(0))
    physical = psutil.cpu_count(logical=False) or usable
    return max(min(usable, physical) // nproc, 1)


def _environment(nproc: int, device: str, node: int) -> dict[str, str]:
    """Return a worker's environment. The user's variables replace wb's `defaults`, but not its `required`."""
    defaults = {
        "OMP_NUM_THREADS": str(_threads_per_rank(nproc)),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }
    # Huge pages take fewer page faults to fill.
    if device == "cpu":
        # glibc asks for them, since torch would also align every tensor to a page. The gaps that aligning
        # leaves, and glibc's caches of small blocks, keep the holes of freed tensors from being used again.
        defaults["GLIBC_TUNABLES"] = (
            "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
        )
        # oneDNN compiles a kernel of 0.6 MiB for each shape of a bf16 product, and would keep 1,024 of them.
        # So would the layer between it and torch.
        defaults |= {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256", "LRU_CACHE_CAPACITY": "256"}
    else:
        defaults["THP_MEM_ALLOC_ENABLE"] = "1"
    required = {
        "WB_NODE": str(node),
        "DS_ACCELERATOR": device,
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8:backslashreplace",
    }
    return defaults | dict(os.environ) | required


def local_environment(rank: int, world_size: int, device: str, store: Path) -> dict[str, str]:
    """Return the environment of one rank of a run on a single host.

    The ranks find each other through the file `store` and talk over loopback, so that nothing listens on the
    network. torchrun would listen on every interface.
    """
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
    """The workers of one attempt on one node."""

    def __init__(self, attempt: Attempt, job: Job, node: int) -> None:
        self.attempt = attempt
        self.job = job
        self.node = node
        self.nproc: int = job.plan["world_size"] // job.nodes
        self.children: list[subprocess.Popen[bytes]] = []
        """On one host, a worker for each rank. On several, only the agent that runs torchrun."""
        self._under_torchrun: dict[int, psutil.Process] = {}

    def start(self, scratch: Path) -> None:
        """Start the workers. `scratch` is a private folder that lasts as long as they do."""
        worker = [*PYTHON_MODULE, _WORKER_MODULE, str(self.attempt.path)]
        if self.job.nodes > 1:
            self._start_torchrun(worker, scratch)
            return
        for rank in range(self.nproc):
            env = local_environment(rank, self.nproc, self.job.plan["device"], scratch / "store")
            self._spawn(worker, env, self.attempt.log(rank))

    def pids(self) -> dict[int, int]:
        """Return each worker's pid by its rank. Under torchrun they appear one by one."""
        if self.job.nodes == 1:
            return {rank: child.pid for rank, child in enumerate(self.children)}
        if self.children and len(self._under_torchrun) < self.nproc:
            with suppress(psutil.Error, KeyError):
                for process in psutil.Process(self.children[0].pid).children():
                    # Between its fork and its exec, a worker still has torchrun's command line.
                    command = process.cmdline()
                    if _WORKER_MODULE in command and "--no-python" not in command:
                        self._under_torchrun[int(process.environ()["RANK"])] = process
        return {rank: process.pid for rank, process in self._under_torchrun.items() if process.is_running()}

    def kill(self) -> None:
        """Kill the workers and whatever they started, and wait until they are gone."""
        for pid in {*self.pids().values(), *(child.pid for child in self.children)}:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
        for child in self.children:
            child.wait()
        psutil.wait_procs(list(self._under_torchrun.values()), timeout=2)

    def _start_torchrun(self, worker: list[str], scratch: Path) -> None:
        cluster = self.job.cluster
        env = _environment(self.nproc, self.job.plan["device"], self.node)
        env["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = "1"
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
        flags = [f"--{name}={value}" for name, value in options.items()]
        agent = [*PYTHON_MODULE, "workbench.worker.process.agent", str(self.attempt.path)]
        self._spawn([*agent, *flags, "--no-python", *worker], env, self.attempt.node_log(self.node))

    def _spawn(self, command: list[str], env: dict[str, str], log: Path) -> None:
        # Nothing is written to stdin. The pipe closes when the supervisor dies, and the child then ends
        # itself (see worker/process/lifeline.py).
        # A process group for each child lets `kill` reach whatever the child has started.
        with log.open("ab") as output:
            child = subprocess.Popen(
                command, env=env, stdin=subprocess.PIPE, stdout=output, stderr=output, process_group=0
            )
        self.children.append(child)
