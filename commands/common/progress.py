"""A spinner on a terminal's stderr while a command works."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING

from workbench.commands.common.output import err
from workbench.models.hub import reporting_downloads
from workbench.views.text import literal

if TYPE_CHECKING:
    from workbench.data.encoding import Progress

Say = Callable[[str], None]
"""A function that replaces the text beside a spinner."""
LOG_SECONDS = 10
"""With no terminal, the least time between two lines of progress."""


def logging_now_and_then() -> Say:
    """Make a function that prints a line of progress, unless it has just printed one."""
    due = 0.0

    def log(words: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + LOG_SECONDS
            err.print(literal(words))

    return log


@contextmanager
def working(first: str) -> Iterator[Say]:
    """Show a spinner with the text `first` while the block runs. Yield a function that changes the text."""
    with err.status(literal(first)) as status, redirect_stdout(sys.stderr):  # libraries log to stdout

        def say(words: str) -> None:
            status.update(literal(words))

        with reporting_downloads(say if err.is_terminal else logging_now_and_then()):
            yield say


def tokenizing(say: Say) -> "Progress":
    """Make a progress callback for data preparation, which counts the examples beside a spinner."""
    return lambda name, done: say(f"Tokenizing {name}: {done:,} examples")


@contextmanager
def preparing_data() -> Iterator["Progress"]:
    """Show a spinner while the block prepares data. Yield the progress callback to prepare it with."""
    with working("Preparing the data") as say:
        yield tokenizing(say)
