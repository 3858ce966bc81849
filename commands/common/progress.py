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


@contextmanager
def working(first: str) -> Iterator[Say]:
    """Yields a function that changes the spinner's words."""
    with err.status(literal(first)) as status, redirect_stdout(sys.stderr):  # libraries log to stdout
        yield lambda words: status.update(literal(words))


def tokenizing(say: Say) -> "Progress":
    return lambda name, done: say(f"Tokenizing {name}: {done:,} examples")


@contextmanager
def preparing_data() -> Iterator["Progress"]:
    with working("Preparing the data") as say:
        yield tokenizing(say)
