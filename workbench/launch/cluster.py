"""This command's place among several nodes.

The nodes share the project's folder. Node 0 creates the attempt there, and the others find it by polling.
"""

import os
import socket
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from workbench.errors import WorkbenchError
from workbench.runs.job import ClusterRecord
from workbench.runs.layout import Attempt, list_runs
from workbench.runs.reader import RunReader

JOIN_SECONDS = 3600
"""How long the other nodes wait for node 0, which tokenizes the data first."""
DEFAULT_PORT = 29500


@dataclass(frozen=True)
class Cluster:
    """The nodes of a launch, as one of them sees them. The default is a single host."""

    nodes: int = 1
    node: int = 0
    """This node's number."""
    endpoint: str | None = None
    """HOST:PORT, at which the ranks meet. None: node 0 chooses its own host name and a free port."""
    is_queued: bool = False
    """Whether the launch is only being checked, on a login node, and Slurm will make it on other machines."""

    @classmethod
    def find(cls, nodes: int | None, node: int | None, endpoint: str | None) -> "Cluster":
        """Take each value from its flag, or else from the variables of Slurm and torch."""
        env = os.environ
        if env.get("SLURM_LOCALID", "0") != "0":
            fix = "Use --ntasks-per-node=1."
            raise WorkbenchError("wb starts a node's ranks itself", where="srun", fix=fix)
        if nodes is None:
            nodes = int(env.get("SLURM_STEP_NUM_NODES", env.get("SLURM_NNODES", 1)))
        if node is None:
            if nodes <= 1:
                node = 0
            elif "SLURM_NODEID" in env:
                node = int(env["SLURM_NODEID"])
            else:
                fix = "Number them from 0."
                raise WorkbenchError("is needed with several nodes", where="--node-rank", fix=fix)
        if not 0 <= node < nodes:
            fix = "Number the nodes from 0, and give their count as --nnodes."
            raise WorkbenchError(f"there is no node {node} among {nodes}", where="--node-rank", fix=fix)
        if endpoint is None and "MASTER_ADDR" in env:
            endpoint = f"{env['MASTER_ADDR']}:{env.get('MASTER_PORT', DEFAULT_PORT)}"
        return cls(nodes, node, endpoint if nodes > 1 else None)

    @property
    def identity(self) -> ClusterRecord:
        """What the nodes of one launch have in common, by which they recognise its attempt."""
        return {
            "nodes": self.nodes,
            "endpoint": self.endpoint,
            "slurm": {
                "job_id": os.environ.get("SLURM_JOB_ID"),
                "restart_count": os.environ.get("SLURM_RESTART_COUNT"),
            },
        }

    def is_requeue_of(self, earlier: ClusterRecord) -> bool:
        """Return whether this is a later start of the Slurm job that recorded `earlier`.

        Slurm starts a job again only once its processes are gone. So a requeued job may resume the run even
        if the run's heartbeat still looks fresh.
        """
        before, now = earlier.get("slurm"), self.identity["slurm"]
        if not before or not now["job_id"]:
            return False
        return before["job_id"] == now["job_id"] and before["restart_count"] != now["restart_count"]

    def describe(self) -> ClusterRecord:
        """Return `Job.cluster`: the identity, and with several nodes the address that torchrun uses."""
        record = self.identity
        if self.nodes > 1:
            record["host"], record["port"] = self._rendezvous_address()
        return record

    def _rendezvous_address(self) -> tuple[str, int]:
        if self.endpoint is None:
            with socket.create_server(("", 0)) as probe:  # port 0 makes the system choose a free one
                return socket.gethostname(), probe.getsockname()[1]
        with suppress(ValueError):
            address = urlsplit(f"//{self.endpoint}")
            if address.hostname:
                return address.hostname, address.port or DEFAULT_PORT
        message = f"{self.endpoint} is not an address"
        raise WorkbenchError(message, where="--rdzv-endpoint", fix="Write HOST:PORT.")

    def find_attempt(self, runs: Path, names: Collection[str]) -> Attempt | None:
        """Find an attempt that node 0 has created for this launch and that this node has not joined.

        Only the runs in `names` are looked at, or all runs if it is empty.
        """
        for run in list_runs(runs):
            if names and run.name not in names:
                continue
            attempts = run.attempts()
            if not attempts or attempts[-1].outcome.exists() or attempts[-1].heartbeat(self.node).exists():
                continue
            with suppress(WorkbenchError):
                reader = RunReader(run)
                if reader.status == "starting" and self.identity.items() <= reader.job.cluster.items():
                    return reader.attempt
        return None

    def await_attempt(self, runs: Path, names: Collection[str]) -> Attempt:
        """Wait until `find_attempt` finds an attempt. Raise an error after `JOIN_SECONDS`."""
        deadline = time.monotonic() + JOIN_SECONDS
        while time.monotonic() < deadline:
            if attempt := self.find_attempt(runs, names):
                return attempt
            time.sleep(1)
        fix = "Run the same command there with --node-rank 0. All nodes must see this folder."
        raise WorkbenchError("node 0 started no run within an hour", where=runs, fix=fix, exit_code=1)


def interface_towards(host: str) -> str | None:
    """Return the network interface through which `host` is reached, or None if it is loopback or unknown.

    Left alone, gloo would use the address of this host's name, which is often loopback.
    """
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, DEFAULT_PORT))  # over UDP this sends nothing; it only picks a route
        local_address = probe.getsockname()[0]
        if local_address.startswith("127."):
            return None
        for name, addresses in psutil.net_if_addrs().items():
            if any(address.address == local_address for address in addresses):
                return name
    return None
