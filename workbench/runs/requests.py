"""Signals as requests to a run."""

import signal
from contextlib import suppress

from workbench.runs.layout import Attempt

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


def stop_on_signals(attempt: Attempt) -> None:
    """For every process of a run, since a scheduler may signal any or all of them."""

    def request_stop(*_: object) -> None:
        with suppress(OSError):
            attempt.request("stop").touch()

    for number in STOP_SIGNALS:
        signal.signal(number, request_stop)
