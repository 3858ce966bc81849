"""The process that owns a node's workers, and writes the node's heartbeat and the attempt's outcome.

It imports no torch and holds almost no memory, so it outlives an out-of-memory kill and can report it.

Arguments: the attempt's folder and the node's number.
"""

import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from workbench.launch.process.ranks import Ranks
from workbench.launch.process.stall import StallWatch
from workbench.runs.create import remove_temporary_files
from workbench.runs.job import Job
from workbench.runs.layout import Attempt
from workbench.runs.liveness import BEAT_SECONDS, Heartbeat, heartbeats
from workbench.runs.outcome import Outcome, exit_outcome, resume_advice
from workbench.runs.requests import stop_on_signals
from workbench.runs.system import SystemLog

POLL_SECONDS = 0.2
TORCHRUN_SECONDS = 3.0
"""How long torchrun is given, after a failure, to name the rank that died."""
RESERVE_BYTES = 1 << 16
"""Disk space that is held while the workers run, and then freed so that a full disk can take the outcome."""


class Supervisor:
    """Runs one node's part of an attempt."""

    def __init__(self, attempt: Attempt, node: int) -> None:
        self.attempt = attempt
        self.node = node
        self.job = Job.read(attempt)
        self.ranks = Ranks(attempt, self.job, node)
        self.stall = StallWatch(attempt, node, self.job.settings["launch"]["stall_seconds"])
        self.pids: dict[int, int] = {}
        """The workers' pids by rank. The thread that logs the system's load reads them too."""

    def run(self) -> None:
        """Start the workers, wait for the attempt to end, kill what is left, and write the outcome."""
        stop_on_signals(self.attempt)
        reserve = self.attempt.path / f".reserve-{self.node}.tmp"
        with tempfile.TemporaryDirectory(prefix="wb-", ignore_cleanup_errors=True) as scratch:
            try:
                reserve.write_bytes(bytes(RESERVE_BYTES))
                self.ranks.start(Path(scratch))
                self.pids = self.ranks.pids()
                with suppress(RuntimeError):  # if no thread can be started, the run does without that log
                    SystemLog(self.attempt, self.node, lambda: self.pids).start()
                outcome = self._watch()
            except OSError as error:
                outcome = Outcome("failed", f"the supervisor failed: {error}")
            finally:
                self.ranks.kill()
        reserve.unlink(missing_ok=True)
        if self.node == 0:
            # The attempts' folders are left alone, since other nodes may still be writing in this one.
            remove_temporary_files(self.attempt.run, attempts=False)
        if not self.attempt.outcome.exists():
            outcome.write(self.attempt.outcome)

    def _watch(self) -> Outcome:
        """Keep the heartbeat fresh until the attempt has ended."""
        next_beat = 0.0
        last_reported = None
        while True:
            self.pids = self.ranks.pids()
            self.stall.check(self.pids)
            state = (self.pids, self.stall.report)
            if time.monotonic() >= next_beat or state != last_reported:
                with suppress(OSError):  # a moment's trouble with the disk must not end a run
                    heartbeat = Heartbeat.now(self.attempt, self.pids.values(), self.stall.report)
                    heartbeat.write(self.attempt, self.node)
                if lost := self._lost_node():
                    return lost
                next_beat = time.monotonic() + BEAT_SECONDS
                last_reported = state
            if outcome := self._outcome_if_ended():
                return outcome
            time.sleep(POLL_SECONDS)

    def _outcome_if_ended(self) -> Outcome | None:
        attempt = self.attempt
        exit_codes = [child.poll() for child in self.ranks.children]
        if outcome := Outcome.read(attempt.outcome):  # written by another node
            return outcome
        # While the model loads there is nothing to save, so a stop need not wait for the workers.
        is_loading = self.node == 0 and not attempt.progress(0).exists()
        if attempt.request("kill").exists() or (is_loading and attempt.request("stop").exists()):
            return Outcome("stopped")
        if any(exit_codes) or (self.job.nodes > 1 and self._reports("*")):
            # A killed rank's peers can notice and fail before its parent has seen it die.
            time.sleep(POLL_SECONDS if self.job.nodes == 1 else TORCHRUN_SECONDS)
            return self._first_cause()
        if None not in exit_codes:
            return Outcome("finished" if attempt.run.model.is_dir() else "stopped")
        return None

    def _reports(self, kind: str) -> list[Path]:
        """List the ranks' failure reports, oldest first.

        The `kind` is `error` for a report that a rank wrote itself, `death` for one that torchrun's agent
        wrote about a rank that died without reporting, or `*` for both.
        """
        return sorted(self.attempt.path.glob(f"rank-*.{kind}.json"), key=lambda path: path.stat().st_mtime_ns)

    def _lost_node(self) -> Outcome | None:
        """Return a failure if the supervisor of any node is gone."""
        if self.job.nodes == 1:
            return None
        with suppress(OSError):  # NFS can fail a read of a file that is being replaced
            for heartbeat in heartbeats(self.attempt, self.job.nodes):
                if not heartbeat.is_alive:
                    advice = resume_advice(self.attempt.run)
                    return Outcome("failed", f"a node was lost: {heartbeat.why_lost}", advice)
        return None

    def _first_cause(self) -> Outcome:
        """Pick the failure that caused the others.

        One death makes every other rank fail too, with a broken connection that it reports. So a process
        that could not report is the likelier cause.
        """
        unreported = self._unreported_exits()
        deaths = [Outcome.read(path) for path in self._reports("death")]
        errors = [Outcome.read(path) for path in self._reports("error")]
        return next(outcome for outcome in [*deaths, self._lost_node(), *unreported, *errors] if outcome)

    def _unreported_exits(self) -> list[Outcome]:
        """Describe the children that failed and left no report, those killed by a signal first."""
        attempt = self.attempt
        signalled: list[Outcome] = []
        exited: list[Outcome] = []
        for rank, child in enumerate(self.ranks.children):
            code = child.poll()
            if not code:
                continue
            outcomes = signalled if code < 0 else exited
            if self.job.nodes == 1:
                if not attempt.failure(rank).exists():
                    outcomes.append(exit_outcome(f"rank {rank}", code, attempt.log(rank)))
            elif code < 0 or not self._reports("*"):
                who = f"torchrun on node {self.node}"
                outcomes.append(exit_outcome(who, code, attempt.node_log(self.node)))
        return [*signalled, *exited]


if __name__ == "__main__":
    Supervisor(Attempt(Path(sys.argv[1])), int(sys.argv[2])).run()
