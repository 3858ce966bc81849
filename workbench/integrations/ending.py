"""Noticing that `Trainer.train` has raised, of which it tells no callback."""

import atexit
import sys
import threading
import time
import traceback
from types import FrameType
from typing import Any

from workbench.integrations.writer import ExternalRunWriter

UNWINDING_SECONDS = 0.5

_calls: list["TrainCall"] = []
_ending = threading.Lock()  # the interpreter's exit must wait for a thread that is writing an outcome


def _stack(frame: FrameType | None) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(frame)] if frame else []


class TrainCall:
    """The call of `train` that the present code runs in."""

    def __init__(self) -> None:
        self._thread, self._earlier_error = threading.get_ident(), getattr(sys, "last_value", None)
        # The innermost: under auto_find_batch_size one `train` starts the loop several times.
        loops = (f for f in _stack(sys._getframe()) if f.f_code.co_name in ("_inner_training_loop", "train"))
        self._frame = next(loops, None)
        self.trainer: Any = self._frame and self._frame.f_locals.get("self")

    def watch(self, writer: ExternalRunWriter) -> None:
        self.writer = writer
        _calls.append(self)

    def is_over(self) -> bool:
        return bool(self._frame) and self._frame not in _stack(sys._current_frames().get(self._thread))

    def error(self) -> BaseException:
        """Python and IPython keep the one that nothing caught."""
        error = getattr(sys, "last_value", None)
        if error is None or error is self._earlier_error:
            return RuntimeError("train() ended early, by an exit or by an error that the script caught")
        return error


def end_the_broken(is_exiting: bool = False) -> None:
    """Gives an outcome to each run whose `train` is over without one. A notebook outlives the error."""
    with _ending:
        for call in list(_calls):
            if not call.writer.is_closed and (is_exiting or call.is_over()):
                time.sleep(0 if is_exiting else UNWINDING_SECONDS)
                call.writer.abort(call.error())
            if call.writer.is_closed:
                _calls.remove(call)


atexit.register(end_the_broken, is_exiting=True)
