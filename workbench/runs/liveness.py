"""Whether a run's processes are alive, from this host or another."""

import json
import socket
import time
from dataclasses import asdict, dataclass

import psutil

from workbench.files import write_text
from workbench.runs.layout import Attempt, read_json

BEAT_SECONDS = 5.0
LOST_SECONDS = 120.0  # network file systems may show a file a minute late


def _age_at_start(process: psutil.Process) -> float:
    # Counted from boot, so that setting the clock does not make a process look like another.
    return process.create_time() - psutil.boot_time()


def identify(pid: int) -> list[float]:
    """A pid with its start time, since pids are reused."""
    return [pid, _age_at_start(psutil.Process(pid))]


def _is_alive(identity: list[float]) -> bool:
    try:
        process = psutil.Process(int(identity[0]))
        return abs(_age_at_start(process) - identity[1]) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


@dataclass(frozen=True)
class Heartbeat:
    host: str
    time: float
    supervisor: list[float]
    workers: list[list[float]]

    def write(self, attempt: Attempt) -> None:
        write_text(attempt.heartbeat, json.dumps(asdict(self)))


def live_pids(attempt: Attempt) -> list[int] | None:
    """The workers alive on this host, or None if nothing watches over the attempt any more."""
    if not attempt.heartbeat.exists():
        return [] if time.time() - attempt.job.stat().st_mtime < LOST_SECONDS else None
    beat = read_json(attempt.heartbeat, lambda content: Heartbeat(**content))
    if beat.host != socket.gethostname():
        return [] if time.time() - beat.time < LOST_SECONDS else None
    if not _is_alive(beat.supervisor):
        return None
    return [int(worker[0]) for worker in beat.workers if _is_alive(worker)]
