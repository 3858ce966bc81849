"""This command's place among several nodes. They share the project's folder and meet through it."""

import os
import socket
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from workbench.errors import WorkbenchError
from workbench.runs.layout import Attempt, list_runs
from workbench.runs.reader import RunReader

JOIN_SECONDS = 3600  # node 0 tokenizes the data first
DEFAULT_PORT = 29500


@dataclass(frozen=True)
class Cluster:
    nodes: int = 1
    node: int = 0
    endpoint: str | None = None

    @classmethod
    def find(cls, nodes: int | None, node: int | None, endpoint: str | None) -> "Cluster":
        """From the flags, else from Slurm's variables."""
        env = os.environ
        if env.get("SLURM_LOCALID", "0") != "0":
            raise WorkbenchError(
                "wb starts a node's ranks itself", where="srun", fix="Use --ntasks-per-node=1."
            )
        if nodes is None:
            nodes = int(env.get("SLURM_STEP_NUM_NODES", env.get("SLURM_NNODES", 1)))
        if node is None and nodes > 1 and "SLURM_NODEID" not in env:
            raise WorkbenchError(
                "is needed with several nodes", where="--node-rank", fix="Number them from 0."
            )
        if node is None:
            node = int(env["SLURM_NODEID"]) if nodes > 1 else 0
        if not 0 <= node < nodes:
            fix = "Number the nodes from 0, and give their count as --nnodes."
            raise WorkbenchError(f"there is no node {node} among {nodes}", where="--node-rank", fix=fix)
        if endpoint is None and "MASTER_ADDR" in env:
            endpoint = f"{env['MASTER_ADDR']}:{env.get('MASTER_PORT', DEFAULT_PORT)}"
        return cls(nodes, node, endpoint if nodes > 1 else None)

    @property
    def identity(self) -> dict[str, Any]:
        """What the nodes of one launch have in common."""
        job = {name: os.environ.get(f"SLURM_{name.upper()}") for name in ("job_id", "restart_count")}
        return {"nodes": self.nodes, "endpoint": self.endpoint, "slurm": job}

    def is_requeue_of(self, earlier: dict[str, Any]) -> bool:
        """Slurm starts a job again only once its earlier processes are gone, whatever their heartbeat."""
        then, now = earlier.get("slurm", {}), self.identity["slurm"]
        return bool(now["job_id"]) and then.get("job_id") == now["job_id"] and then != now

    def describe(self) -> dict[str, Any]:
        """On node 0: the identity, and where torchrun is to listen."""
        if self.nodes == 1:
            return self.identity
        if self.endpoint is None:
            with socket.create_server(("", 0)) as free:
                return self.identity | {"host": socket.gethostname(), "port": free.getsockname()[1]}
        with suppress(ValueError):
            address = urlsplit(f"//{self.endpoint}")
            if address.hostname:
                return self.identity | {"host": address.hostname, "port": address.port or DEFAULT_PORT}
        raise WorkbenchError(
            f"{self.endpoint} is not an address", where="--rdzv-endpoint", fix="Write HOST:PORT."
        )

    def find_attempt(self, runs: Path, names: Collection[str]) -> Attempt | None:
        """On the other nodes: an attempt that node 0 has started for them, under these names or any."""
        for run in list_runs(runs):
            attempts = run.attempts() if not names or run.name in names else []
            if not attempts or attempts[-1].outcome.exists() or attempts[-1].heartbeat(self.node).exists():
                continue
            with suppress(WorkbenchError):
                reader = RunReader(run)
                if reader.status == "starting" and self.identity.items() <= reader.job.cluster.items():
                    return reader.attempt
        return None

    def await_attempt(self, runs: Path, names: Collection[str]) -> Attempt:
        deadline = time.monotonic() + JOIN_SECONDS
        while time.monotonic() < deadline:
            if attempt := self.find_attempt(runs, names):
                return attempt
            time.sleep(1)
        fix = "Run the same command there with --node-rank 0. All nodes must see this folder."
        raise WorkbenchError("node 0 started no run within an hour", where=runs, fix=fix, exit_code=1)


def interface_towards(host: str) -> str | None:
    """gloo would use the address of this host's name, which is often loopback."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, DEFAULT_PORT))  # sends nothing; it only picks a route
        own = probe.getsockname()[0]
        for name, addresses in psutil.net_if_addrs().items():
            if not own.startswith("127.") and any(address.address == own for address in addresses):
                return name
    return None
