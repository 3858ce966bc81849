"""A spinner on a terminal's stderr while a command works."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING

from workbench.commands.common.output import err
from workbench.views.text import literal

if TYPE_CHECKING:
    from workbench.data.encoding import Progress

Say = Callable[[str], None]
"""A function that replaces the text beside a spinner."""


@contextmanager
def working(first: str) -> Iterator[Say]:
    """Show a spinner with the text `first` while the block runs. Yield a function that changes the text."""
    with err.status(literal(first)) as status, redirect_stdout(sys.stderr):  # libraries log to stdout
        yield lambda words: status.update(literal(words))


def tokenizing(say: Say) -> "Progress":
    """Make a progress callback for data preparation, which counts the examples beside a spinner."""
    return lambda name, done: say(f"Tokenizing {name}: {done:,} examples")


@contextmanager
def preparing_data() -> Iterator["Progress"]:
    """Show a spinner while the block prepares data. Yield the progress callback to prepare it with."""
    with working("Preparing the data") as say:
        yield tokenizing(say)
