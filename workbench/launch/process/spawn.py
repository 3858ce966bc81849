"""Start a process in a session of its own, so that it outlives the terminal."""

import subprocess
import sys
import time

from workbench.errors import WorkbenchError
from workbench.runs.layout import Attempt
from workbench.runs.liveness import Heartbeat
from workbench.runs.outcome import exit_outcome

PYTHON_MODULE = [sys.executable, "-P", "-m"]
"""The start of a command that runs a module. -P keeps a user's `random.py` from hiding the library's."""


def start_supervisor(attempt: Attempt, node: int) -> None:
    """Start the supervisor of an attempt on this node. It starts the node's ranks."""
    start_detached("workbench.launch.process.supervisor", "the supervisor", attempt, node)


def start_detached(module: str, who: str, folder: Attempt, node: int, if_killed: str | None = None) -> None:
    """Run `module` for an attempt's or a pipeline's folder, and return once it writes the heartbeat there.

    Until then the heartbeat names the calling process, which must stay alive or the folder would look lost.
    `who` and `if_killed` are as for `exit_outcome`, in case the process ends first.
    """
    log = folder.node_log(node)
    with log.open("ab") as output:
        process = subprocess.Popen(
            [*PYTHON_MODULE, module, str(folder.path), str(node)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    while not _has_taken_over(folder, node, process.pid):
        if folder.outcome.exists():
            return
        code = process.poll()
        if code is not None:
            outcome = exit_outcome(who, code, log, if_killed)
            raise WorkbenchError(outcome.error or "", fix=outcome.fix or "", exit_code=1)
        time.sleep(0.02)


def _has_taken_over(folder: Attempt, node: int, pid: int) -> bool:
    return folder.heartbeat(node).exists() and Heartbeat.read(folder, node).supervisor[0] == pid
