"""Whether a run's processes are alive, from this host or another."""

import json
import math
import os
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import psutil

from workbench.files import write_text
from workbench.runs.layout import Attempt, read_json

BEAT_SECONDS = 5.0
LOST_SECONDS = 120.0  # network file systems may show a file a minute late


def _age_at_start(process: psutil.Process) -> float:
    # Counted from boot, so that setting the clock does not make a process look like another.
    return process.create_time() - psutil.boot_time()


def _identify(pids: Iterable[int]) -> list[list[float]]:
    """Each pid with its start time, since pids are reused."""
    identities = []
    for pid in pids:
        with suppress(psutil.Error):
            identities.append([pid, _age_at_start(psutil.Process(pid))])
    return identities


def _is_alive(identity: list[float]) -> bool:
    try:
        process = psutil.Process(int(identity[0]))
        return abs(_age_at_start(process) - identity[1]) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _machine() -> str:
    """Equal where pids mean the same: containers can share a host name, and a reboot keeps it."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return ""


@dataclass(frozen=True)
class Heartbeat:
    host: str
    machine: str
    time: float
    supervisor: list[float]
    workers: list[list[float]]
    folder: int
    """The attempt's inode, which tells a copy of a live run from the run."""
    stall: str | None = None
    """While the node makes no progress: where each of its ranks is."""

    @classmethod
    def now(cls, attempt: Attempt, workers: Iterable[int] = (), stall: str | None = None) -> "Heartbeat":
        (supervisor,) = _identify([os.getpid()])
        place = socket.gethostname(), _machine()
        return cls(*place, time.time(), supervisor, _identify(workers), attempt.path.stat().st_ino, stall)

    @classmethod
    def read(cls, attempt: Attempt, node: int) -> "Heartbeat":
        beat = read_json(attempt.heartbeat(node), lambda content: cls(**content))
        if beat.is_local and beat.folder != attempt.path.stat().st_ino:
            return replace(beat, supervisor=[beat.supervisor[0], math.nan], workers=[])
        return beat

    def write(self, attempt: Attempt, node: int) -> None:
        write_text(attempt.heartbeat(node), json.dumps(asdict(self)))

    @property
    def is_local(self) -> bool:
        return (self.host, self.machine) == (socket.gethostname(), _machine())

    @property
    def is_alive(self) -> bool:
        return _is_alive(self.supervisor) if self.is_local else time.time() - self.time < LOST_SECONDS

    @property
    def pids(self) -> list[int]:
        """Its workers that are alive on this host."""
        return [int(worker[0]) for worker in self.workers if _is_alive(worker)] if self.is_local else []

    @property
    def obituary(self) -> str:
        pid = int(self.supervisor[0])
        return f"the supervisor (pid {pid} on {self.host}) was killed, or this folder was moved or copied"


def heartbeats(attempt: Attempt, nodes: int) -> list[Heartbeat]:
    """Node 0's, and those of the other nodes that have joined."""
    return [
        Heartbeat.read(attempt, node)
        for node in range(nodes)
        if node == 0 or attempt.heartbeat(node).exists()
    ]
