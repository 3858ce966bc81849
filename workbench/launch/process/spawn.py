"""Start a process in a session of its own, so that it outlives the terminal."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

from workbench.errors import WorkbenchError
from workbench.runs.layout import Attempt
from workbench.runs.liveness import Heartbeat
from workbench.runs.outcome import exit_outcome

PYTHON_MODULE = [sys.executable, "-P", "-m"]
"""The start of a command that runs a module. -P keeps a user's `random.py` from hiding the library's."""


def start_supervisor(attempt: Attempt, node: int, gpus: Sequence[str] = ()) -> None:
    """Start the supervisor of an attempt on this node. It starts the node's ranks.

    With `gpus`, which are entries of CUDA_VISIBLE_DEVICES, the ranks see only those.
    """
    env = None
    if gpus:
        env = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    start_detached("workbench.launch.process.supervisor", "the supervisor", attempt, node, env=env)


def start_detached(
    module: str,
    who: str,
    folder: Attempt,
    node: int,
    if_killed: str | None = None,
    env: Mapping[str, str] | None = None,
) -> None:
    """Run `module` in a new process, and wait until that process has written its heartbeat or an outcome.

    `folder` is an attempt's folder, or a pipeline's, which has the same layout and so the same class.

    The wait is needed because node 0's heartbeat names the calling process until the new one replaces it. A
    heartbeat that names a dead process makes `wb runs` report the run as `lost`.

    If the process ends without writing either, raise an error that calls it `who`. After a SIGKILL, that
    error's fix is `if_killed`, or by default how to resume the attempt's run.
    """
    log = folder.node_log(node)
    with log.open("ab") as output:
        process = subprocess.Popen(
            [*PYTHON_MODULE, module, str(folder.path), str(node)],
            env=env,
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
    """Tell whether the node's heartbeat was written by the process `pid`."""
    if not folder.heartbeat(node).exists():
        return False
    writer_pid, _start_time = Heartbeat.read(folder, node).supervisor
    return writer_pid == pid
