"""Owns a node's workers, and writes its heartbeat and the attempt's outcome.

It imports no torch and holds almost no memory, so it outlives an out-of-memory kill and can report it.
"""

import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from workbench.launch.ranks import Ranks
from workbench.launch.stall import StallWatch
from workbench.runs.create import sweep
from workbench.runs.job import Job
from workbench.runs.layout import Attempt
from workbench.runs.liveness import BEAT_SECONDS, Heartbeat, heartbeats
from workbench.runs.outcome import Outcome, exit_outcome, resume_advice
from workbench.runs.requests import stop_on_signals
from workbench.runs.system import SystemLog

POLL_SECONDS = 0.2
TORCHRUN_SECONDS = 3.0  # for it to name the rank that died
RESERVE_BYTES = 1 << 16


class Supervisor:
    def __init__(self, attempt: Attempt, node: int) -> None:
        self.attempt, self.node, self.job = attempt, node, Job.read(attempt)
        self.ranks = Ranks(attempt, self.job, node)
        self.stall = StallWatch(attempt, node, self.job.settings["launch"]["stall_seconds"])
        self.pids: dict[int, int] = {}

    def run(self) -> None:
        stop_on_signals(self.attempt)
        reserve = self.attempt.path / f".reserve-{self.node}.tmp"  # room to report a full disk
        with tempfile.TemporaryDirectory(prefix="wb-", ignore_cleanup_errors=True) as scratch:
            try:
                reserve.write_bytes(bytes(RESERVE_BYTES))
                self.ranks.start(Path(scratch))
                self.pids = self.ranks.pids()
                with suppress(RuntimeError):  # no thread can be had
                    SystemLog(self.attempt, self.node, lambda: self.pids).start()
                outcome = self._watch()
            except OSError as error:
                outcome = Outcome("failed", f"the supervisor failed: {error}")
            finally:
                self.ranks.kill()
        reserve.unlink(missing_ok=True)
        if self.node == 0:
            sweep(self.attempt.run, attempts=False)
        if not self.attempt.outcome.exists():
            outcome.write(self.attempt.outcome)

    def _watch(self) -> Outcome:
        next_beat, told = 0.0, None
        while True:
            pids = self.pids = self.ranks.pids()
            self.stall.check(pids)
            if time.monotonic() >= next_beat or told != (pids, self.stall.report):
                with suppress(OSError):  # a moment's trouble with the disk must not end a run
                    Heartbeat.now(self.attempt, pids.values(), self.stall.report).write(
                        self.attempt, self.node
                    )
                if lost := self._lost_node():
                    return lost
                next_beat, told = time.monotonic() + BEAT_SECONDS, (pids, self.stall.report)
            if outcome := self._ending():
                return outcome
            time.sleep(POLL_SECONDS)

    def _ending(self) -> Outcome | None:
        attempt = self.attempt
        codes = [child.poll() for child in self.ranks.children]
        if outcome := Outcome.read(attempt.outcome):  # written by another node
            return outcome
        is_loading = self.node == 0 and not attempt.progress(0).exists()  # so there is nothing to save
        if attempt.request("kill").exists() or (is_loading and attempt.request("stop").exists()):
            return Outcome("stopped")
        if any(codes) or (self.job.nodes > 1 and self._reports("*")):
            # A killed rank's peers can notice before its parent does.
            time.sleep(POLL_SECONDS if self.job.nodes == 1 else TORCHRUN_SECONDS)
            return self._cause()
        if None not in codes:
            return Outcome("finished" if attempt.run.model.is_dir() else "stopped")
        return None

    def _reports(self, kind: str) -> list[Path]:
        return sorted(self.attempt.path.glob(f"rank-*.{kind}.json"), key=lambda path: path.stat().st_mtime_ns)

    def _lost_node(self) -> Outcome | None:
        with suppress(OSError):  # NFS can fail a read of a file that is being replaced
            for beat in heartbeats(self.attempt, self.job.nodes) if self.job.nodes > 1 else []:
                if not beat.is_alive:
                    advice = resume_advice(self.attempt.run)
                    return Outcome("failed", f"a node was lost: {beat.obituary}", advice)
        return None

    def _cause(self) -> Outcome:
        """One death makes the other ranks fail too. Those that could not report are the likelier cause."""
        attempt = self.attempt
        silent = []
        for rank, child in enumerate(self.ranks.children):
            code = child.poll()
            if code and self.job.nodes == 1 and not attempt.failure(rank).exists():
                silent.append((code, exit_outcome(f"rank {rank}", code, attempt.log(rank))))
            elif code and self.job.nodes > 1 and (code < 0 or not self._reports("*")):
                who = f"torchrun on node {self.node}"
                silent.append((code, exit_outcome(who, code, attempt.node_log(self.node))))
        deaths, errors = (map(Outcome.read, self._reports(kind)) for kind in ("death", "error"))
        unreported = [outcome for _, outcome in sorted(silent, key=lambda pair: pair[0] > 0)]
        return next(filter(None, [*deaths, self._lost_node(), *unreported, *errors]))


if __name__ == "__main__":
    Supervisor(Attempt(Path(sys.argv[1])), int(sys.argv[2])).run()
