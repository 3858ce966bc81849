"""What `wb eval`, `chat` and `export` have in common."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated

from typer import Argument, Option

from workbench.commands.output import err
from workbench.views.text import literal

AnyModel = Annotated[
    str,
    Argument(metavar="MODEL", help="A run, latest, a checkpoint, a folder, a Hugging Face name, or tiny."),
]
Step = Annotated[int | None, Option("--step", metavar="N", help="Use a run's checkpoint of this step.")]


@contextmanager
def working(first: str) -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal's stderr. Yields a function that changes its words."""
    with err.status(literal(first)) as status, redirect_stdout(sys.stderr):  # libraries log to stdout
        yield lambda words: status.update(literal(words))
