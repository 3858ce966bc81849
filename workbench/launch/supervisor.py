"""Owns a run's workers, and writes its heartbeat and its outcome.

It imports no torch and holds almost no memory, so it outlives an out-of-memory kill and can report it.
"""

import os
import signal
import socket
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from subprocess import Popen

from workbench.launch.ranks import environment, kill_worker, start_worker
from workbench.runs.job import Job
from workbench.runs.layout import Attempt
from workbench.runs.lines import last_lines
from workbench.runs.liveness import BEAT_SECONDS, Heartbeat, identify
from workbench.runs.outcome import Outcome

POLL_SECONDS = 0.1


def _cause(attempt: Attempt, codes: list[int | None]) -> Outcome:
    """One rank's death makes the others fail too; this finds the first."""
    for rank, code in enumerate(codes):
        if code and code < 0:
            name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
            memory = "If no one sent it, memory ran out: lower train.micro_batch_size or data.block_size."
            fix = memory if code == -signal.SIGKILL else f"Its log is {attempt.log(rank)}"
            return Outcome("failed", f"rank {rank} was killed by {name}", fix)
    reports = [path for path in map(attempt.failure, range(len(codes))) if path.exists()]
    if reports and (outcome := Outcome.read(min(reports, key=lambda path: path.stat().st_mtime_ns))):
        return outcome
    rank = next(rank for rank, code in enumerate(codes) if code)
    last_words = b"\n".join(last_lines(attempt.log(rank), 3)).decode(errors="replace")[-600:]
    return Outcome(
        "failed", f"rank {rank} exited with {codes[rank]}: {last_words}", f"Its log is {attempt.log(rank)}"
    )


def _watch(attempt: Attempt, workers: list[Popen[bytes]]) -> Outcome:
    identities = [identify(worker.pid) for worker in workers]
    next_beat = 0.0
    while True:
        if time.monotonic() >= next_beat:
            Heartbeat(socket.gethostname(), time.time(), identify(os.getpid()), identities).write(attempt)
            next_beat = time.monotonic() + BEAT_SECONDS
        codes = [worker.poll() for worker in workers]
        if any(codes):
            time.sleep(POLL_SECONDS)  # a killed rank's peers can notice before its parent does
            return _cause(attempt, [worker.poll() for worker in workers])
        if None not in codes:
            return Outcome("finished" if attempt.run.model.is_dir() else "stopped")
        if attempt.request("kill").exists():
            return Outcome("stopped")
        time.sleep(POLL_SECONDS)


def supervise(attempt: Attempt) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: attempt.request("stop").touch())
    plan = Job.read(attempt).plan
    try:
        with ExitStack() as cleanup:
            rendezvous = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="wb-"))) / "store"
            workers = []
            for rank in range(plan["world_size"]):
                env = environment(rank, plan["world_size"], plan["device"], rendezvous)
                workers.append(start_worker(attempt, rank, env))
                cleanup.callback(kill_worker, workers[-1])
            outcome = _watch(attempt, workers)
    except OSError as error:
        outcome = Outcome("failed", f"the supervisor failed: {error}")
    outcome.write(attempt.outcome)


if __name__ == "__main__":
    supervise(Attempt(Path(sys.argv[1])))
