"""A progress bar that appears only once a read turns out to be long."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console

DELAY_SECONDS = 1.0
REFRESH_SECONDS = 0.1


@contextmanager
def reading(console: Console, label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function to call with the bytes read so far and the bytes in all.

    The bar is drawn only on a terminal, and is erased when the block ends.
    """
    next_draw = time.monotonic() + DELAY_SECONDS if console.is_terminal else math.inf
    bar = None

    def report(done: int, total: int) -> None:
        nonlocal next_draw, bar
        if time.monotonic() < next_draw:
            return
        next_draw = time.monotonic() + REFRESH_SECONDS
        if bar is None:
            from rich import progress  # a short read does not pay for this import

            columns = (
                progress.BarColumn(),
                progress.DownloadColumn(binary_units=True),
                progress.TimeRemainingColumn(),
            )
            bar = progress.Progress(label, *columns, console=console, transient=True, auto_refresh=False)
            bar.add_task(label, total=total, completed=done)
            stack.enter_context(bar)
        bar.update(bar.task_ids[0], completed=done, refresh=True)

    with ExitStack() as stack:
        yield report
