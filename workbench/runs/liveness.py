"""Tell whether a run's processes are alive, from the host that runs them or from another.

Each node's supervisor rewrites a heartbeat file every few seconds. On the same machine a reader looks up the
processes that the file names. From another machine it can only go by the file's age.
"""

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
from workbench.runs.layout import Attempt, read_json_if_intact

BEAT_SECONDS = 5.0
"""How often a supervisor rewrites its heartbeat."""
LOST_SECONDS = 120.0
"""The age at which another host's heartbeat counts as dead. A network file system can be a minute late."""

ProcessIdentity = list[float]
"""A pid and its start time in seconds after boot. Pids are reused, so one alone does not name a process."""


def _seconds_from_boot_to_start(process: psutil.Process) -> float:
    # Counted from boot, so that setting the clock does not make a process look like another.
    return process.create_time() - psutil.boot_time()


def _identify(pids: Iterable[int]) -> list[ProcessIdentity]:
    """Pair each pid with its start time, leaving out the processes that are gone."""
    identities = []
    for pid in pids:
        with suppress(psutil.Error):
            identities.append([pid, _seconds_from_boot_to_start(psutil.Process(pid))])
    return identities


def _is_alive(identity: ProcessIdentity) -> bool:
    pid, started = identity
    try:
        process = psutil.Process(int(pid))
        is_same_process = abs(_seconds_from_boot_to_start(process) - started) < 2
        return is_same_process and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _machine_id() -> str:
    """Return a text that two processes share only if a pid means the same to both.

    The host name is not enough: containers can share it, and a reboot keeps it.
    """
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return ""


@dataclass(frozen=True)
class Heartbeat:
    """A node's latest sign of life. The fields are the keys of `node-I.heartbeat.json`."""

    host: str
    machine: str
    """The boot and pid namespace in which the pids below have their meaning."""
    time: float
    """When it was written, in seconds since the epoch."""
    supervisor: ProcessIdentity
    workers: list[ProcessIdentity]
    folder: int
    """The inode of the attempt's folder, which tells a live run from a copy of it."""
    stall: str | None = None
    """While the node makes no progress: where each of its ranks is."""

    @classmethod
    def now(cls, attempt: Attempt, workers: Iterable[int] = (), stall: str | None = None) -> "Heartbeat":
        """Make a heartbeat that names the calling process as the supervisor of the pids in `workers`."""
        (supervisor,) = _identify([os.getpid()])
        return cls(
            host=socket.gethostname(),
            machine=_machine_id(),
            time=time.time(),
            supervisor=supervisor,
            workers=_identify(workers),
            folder=attempt.path.stat().st_ino,
            stall=stall,
        )

    @classmethod
    def read(cls, attempt: Attempt, node: int) -> "Heartbeat":
        """Read a node's heartbeat. A missing file raises FileNotFoundError.

        A live supervisor replaces the file atomically, so a damaged one is what a crash of the machine left.
        It is read as `NO_HEARTBEAT`.
        """
        beat = read_json_if_intact(attempt.heartbeat(node), lambda content: cls(**content))
        if beat is None:
            return NO_HEARTBEAT
        if beat.is_local and beat.folder != attempt.path.stat().st_ino:
            # This folder is a copy, and the processes belong to the original. No start time equals NaN.
            return replace(beat, supervisor=[beat.supervisor[0], math.nan], workers=[])
        return beat

    def write(self, attempt: Attempt, node: int) -> None:
        """Replace the node's heartbeat file atomically."""
        write_text(attempt.heartbeat(node), json.dumps(asdict(self)))

    @property
    def is_local(self) -> bool:
        """Whether the calling process can look up the pids."""
        return (self.host, self.machine) == (socket.gethostname(), _machine_id())

    @property
    def is_alive(self) -> bool:
        """Whether the supervisor still runs: by its pid on this machine, and by the file's age elsewhere."""
        if self.is_local:
            return _is_alive(self.supervisor)
        return time.time() - self.time < LOST_SECONDS

    @property
    def pids(self) -> list[int]:
        """The node's workers that are alive on this machine."""
        if not self.is_local:
            return []
        return [int(worker[0]) for worker in self.workers if _is_alive(worker)]

    @property
    def why_lost(self) -> str:
        """What to tell the user when the supervisor is gone and has written no outcome."""
        if self is NO_HEARTBEAT:
            return "its heartbeat file is damaged or missing, as after a power cut"
        pid = int(self.supervisor[0])
        return f"the supervisor (pid {pid} on {self.host}) was killed, or this folder was moved or copied"


NO_HEARTBEAT = Heartbeat(host="", machine="", time=-math.inf, supervisor=[0, math.nan], workers=[], folder=0)
"""Stands for a heartbeat that cannot be read. It is never alive, and names no process."""


def heartbeats(attempt: Attempt, nodes: int) -> list[Heartbeat]:
    """Read node 0's heartbeat, and then those of the other nodes that have joined."""
    joined = [node for node in range(1, nodes) if attempt.heartbeat(node).exists()]
    return [Heartbeat.read(attempt, node) for node in [0, *joined]]
