"""Notices when `Trainer.train` has raised an exception, since transformers calls no callback then.

In a notebook, or in a script that catches the error, the process lives on, and the run would look alive for
ever. So the call's stack frame is remembered, and the heartbeat thread checks that it is still on the stack.
"""

import atexit
import inspect
import sys
import threading
import time
import traceback
from types import FrameType
from typing import Any

from workbench.integrations.writer import ExternalRunWriter

TRAINING_LOOPS = ("_inner_training_loop", "train")
"""The methods of a Trainer whose end is the end of a run. The first is private, but it is needed: under
auto_find_batch_size, one `train` starts it several times."""
UNWINDING_SECONDS = 0.5
"""How long an exception is given to reach the top level, where Python keeps it as `sys.last_value`."""

_open_calls: list["TrainCall"] = []
_lock = threading.Lock()  # the interpreter's exit must wait for a thread that is writing an outcome


def _stack(frame: FrameType | None) -> list[FrameType]:
    """List a frame and its callers, innermost first."""
    return [each for each, _ in traceback.walk_stack(frame)] if frame else []


class TrainCall:
    """The call of a Trainer's training loop inside which this object is made."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._earlier_error = getattr(sys, "last_value", None)
        callers = _stack(inspect.currentframe())
        self._frame = next((frame for frame in callers if frame.f_code.co_name in TRAINING_LOOPS), None)
        self.trainer: Any = self._frame.f_locals.get("self") if self._frame else None
        """The Trainer, which transformers does not pass to callbacks."""

    def register(self, writer: ExternalRunWriter) -> None:
        """Have `close_abandoned_runs` close `writer` if this call ends without doing so."""
        self.writer = writer
        _open_calls.append(self)

    def has_ended(self) -> bool:
        """Whether the loop has returned or raised. Any thread may ask."""
        if self._frame is None:
            return False
        return self._frame not in _stack(sys._current_frames().get(self._thread))

    def error(self) -> BaseException:
        """Return the exception that ended the call, or a general one if the script caught that exception."""
        error = getattr(sys, "last_value", None)
        if error is None or error is self._earlier_error:
            return RuntimeError("train() ended early, by an exit or by an error that the script caught")
        return error


def close_abandoned_runs(is_exiting: bool = False) -> None:
    """Write the outcome of each run whose training loop has ended without one, and forget closed runs."""
    with _lock:
        for call in list(_open_calls):
            if not call.writer.is_closed and (is_exiting or call.has_ended()):
                if not is_exiting:
                    time.sleep(UNWINDING_SECONDS)
                call.writer.abort(call.error())
            if call.writer.is_closed:
                _open_calls.remove(call)


atexit.register(close_abandoned_runs, is_exiting=True)
