"""Noticing that `Trainer.train` has raised, of which it tells no callback."""

import sys
import threading
import time
import traceback
from types import FrameType
from typing import Any

UNWINDING_SECONDS = 1.0


def _stack(frame: FrameType | None) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(frame)] if frame else []


class TrainCall:
    """The call of `train` that the present code runs in."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._frame = next(
            (frame for frame in _stack(sys._getframe()) if frame.f_code.co_name == "train"), None
        )
        self._earlier_error = getattr(sys, "last_value", None)

    @property
    def trainer(self) -> Any:
        return self._frame and self._frame.f_locals.get("self")

    def has_ended(self) -> bool:
        """For another thread to ask. A notebook's process outlives the error."""
        if not self._frame or self._frame in _stack(sys._current_frames().get(self._thread)):
            return False
        time.sleep(UNWINDING_SECONDS)
        return True

    @property
    def error(self) -> BaseException:
        """Python and IPython keep the one that nothing caught."""
        error = getattr(sys, "last_value", None)
        if error is None or error is self._earlier_error:
            return RuntimeError("train() ended early, by an exit or by an error that the script caught")
        return error
