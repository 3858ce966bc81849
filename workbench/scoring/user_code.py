"""Calls the functions that settings name as `file.py:name`, in a child process that is killed if one hangs.

There they run in the main thread, with no CUDA context, so they may use signals and process pools.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from workbench.config.project import Project
from workbench.errors import WorkbenchError
from workbench.scoring.user_process import GRACE_SECONDS

IMPORT_SECONDS = 600.0
"""How long a file may take to be imported. It may load a model."""
MISSING_MODULE = "missing_module"
_SCHEDULERS_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


@dataclass
class CallFailed(Exception):
    """A user's function raised, hung, or ended its process."""

    problem: str
    """What happened, as it would follow the function's name: `raised KeyError('a')`."""
    line: int | None = None
    """The line of the user's file at which it happened."""
    trace: str = ""
    lacks_module: bool = False
    is_hang: bool = False


class _Child:
    """One process that runs `user_process.py`, in a process group of its own."""

    def __init__(self, project_folder: Path) -> None:
        self.connection, theirs = Pipe()
        watched, self._lifeline = os.pipe()
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        descriptors = [theirs.fileno(), watched, self._stacks.fileno()]
        script = Path(__file__).with_name("user_process.py")
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-u", script, *map(str, descriptors), project_folder],
            stdin=subprocess.DEVNULL,
            stdout=2,  # what the user prints stays out of wb's JSON
            pass_fds=descriptors,
            start_new_session=True,  # Ctrl-C is for wb to handle
        )
        theirs.close()
        os.close(watched)

    def stacks(self) -> str:
        """Ask the process where each of its threads is. The main thread comes last."""
        self.process.send_signal(signal.SIGUSR2)
        time.sleep(0.2)
        self._stacks.seek(0)
        return self._stacks.read().decode(errors="replace")

    def end(self, grace_seconds: float) -> int:
        """End the process and all that it has started. Return its status."""
        self.connection.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(grace_seconds)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        os.close(self._lifeline)
        self._stacks.close()
        return self.process.wait()


class UserCode:
    """A process for the user's functions. It starts on first use, and again after it was killed."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._children: list[_Child] = []
        """The process, if one is running. It is a list so that the finalizer can share it."""
        self._imported: set[str] = set()
        weakref.finalize(self, _end_all, self._children, GRACE_SECONDS)

    def parameters(self, function: str) -> dict[str, bool]:
        """Import a function, and say of each parameter whether it is required. `**` is any other keyword."""
        try:
            return dict(self._ask("parameters", function, None, IMPORT_SECONDS))
        except CallFailed as failure:
            fix, code = f"{correction(function, failure)}.", ""
            if failure.lacks_module:
                fix, code = f"{fix[:-1]}, or install that module.", MISSING_MODULE
            message = f"{failure.problem} when its file was run"
            raise WorkbenchError(message, where=function, fix=fix, code=code) from None

    def call(self, function: str, arguments: dict[str, Any], seconds: float, as_text: bool = False) -> Any:
        """Call a function by keyword, await it if it is async, and return its result; or raise `CallFailed`.

        The result is made of built-in types, and every number in it is an int or a float.
        """
        return self.call_and_log(function, arguments, seconds, (), as_text)[0]

    def call_and_log(
        self,
        function: str,
        arguments: dict[str, Any],
        seconds: float,
        callbacks: Sequence[str],
        as_text: bool = False,
    ) -> tuple[Any, list[tuple[str, float]]]:
        """Like `call`, with those of TRL's `log_metric` and `log_extra` that `callbacks` names.

        Also return the names and values that `log_metric` was given.
        """
        result, logged = self._ask("text" if as_text else "plain", function, (arguments, callbacks), seconds)
        return result, logged

    def close(self) -> None:
        """End the process, if there is one."""
        self._end(GRACE_SECONDS)

    def _end(self, grace_seconds: float) -> int:
        self._imported.clear()
        return _end_all(self._children, grace_seconds)

    def _ask(self, action: str, function: str, arguments: Any, seconds: float, may_retry: bool = True) -> Any:
        if action != "parameters" and function not in self._imported:
            self.parameters(function)  # importing does not count against the call's time
        file, _, name = function.rpartition(":")
        path = os.path.abspath(self._project.path(file))
        if not self._children:
            self._children.append(_Child(self._project.root.absolute()))
        child = self._children[0]
        try:
            child.connection.send((action, path, name, arguments))
            reply = child.connection.recv() if child.connection.poll(min(seconds, 1e6)) else None
        except (EOFError, ConnectionError):
            status = self._end(GRACE_SECONDS)
            # A scheduler warns every process of a job, and the run has yet to finish its step and save.
            if -status in _SCHEDULERS_SIGNALS and may_retry:
                return self._ask(action, function, arguments, seconds, may_retry=False)
            how = f"by signal {-status}" if status < 0 else f"with status {status}"
            raise CallFailed(f"ended its process {how}") from None
        except BaseException:  # after an interrupt, this call's reply would be read as the next call's
            self._end(0)
            raise
        if reply is None:
            stacks = child.stacks()
            self._end(0)
            main_thread = stacks.strip().rpartition("\n\n")[2]
            frame = re.search(rf'File "{re.escape(path)}", line (\d+)', main_thread)
            line = int(frame[1]) if frame else None
            raise CallFailed(f"did not return within {seconds:g} s", line, stacks, is_hang=True)
        succeeded, result = reply
        if not succeeded:
            error, *details = result
            raise CallFailed(f"raised {error}", *details)
        self._imported.add(function)
        return result


def _end_all(children: list[_Child], grace_seconds: float) -> int:
    return children.pop().end(grace_seconds) if children else 0


def correction(function: str, failure: CallFailed) -> str:
    """Begin the fix for a failure: `Correct line 3 of rewards.py`."""
    file = Path(function.rpartition(":")[0]).name
    return f"Correct line {failure.line} of {file}" if failure.line else "Correct it"
