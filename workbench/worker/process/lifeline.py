"""Makes a worker end when its supervisor dies, so that no orphan keeps a GPU busy."""

import os
import shutil
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

from workbench.runs.layout import Attempt
from workbench.runs.liveness import Heartbeat
from workbench.runs.outcome import Outcome, resume_advice
from workbench.runs.requests import stop_on_signals


def _die_with_supervisor(attempt: Attempt, node: int) -> None:
    """Wait for the supervisor to die, mark the attempt as lost, and kill this process group."""
    os.read(sys.stdin.fileno(), 1)  # nothing is ever written; the pipe closes when the supervisor dies
    try:
        if store := os.environ.get("WB_STORE"):
            shutil.rmtree(Path(store).parent, ignore_errors=True)
        with suppress(OSError):
            if not attempt.outcome.exists():  # other hosts then need not wait for the heartbeat to go stale
                why_lost = Heartbeat.read(attempt, node).why_lost
                Outcome("lost", why_lost, resume_advice(attempt.run)).write(attempt.outcome)
    finally:
        os.killpg(0, signal.SIGKILL)


def attach(attempt: Attempt) -> None:
    """Start watching the supervisor, and turn signals such as SIGTERM into a request to save and stop."""
    stop_on_signals(attempt)
    node = int(os.environ["WB_NODE"])
    threading.Thread(target=_die_with_supervisor, args=(attempt, node), daemon=True).start()
