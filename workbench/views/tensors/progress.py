"""A progress bar that appears only once a read turns out to be long."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console

PATIENCE_SECONDS = 1.0


@contextmanager
def reading(console: Console, label: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function to call with the bytes done and the bytes in all."""
    due, bar = time.monotonic() + (PATIENCE_SECONDS if console.is_terminal else math.inf), None

    def report(done: int, total: int) -> None:
        nonlocal due, bar
        if time.monotonic() < due:
            return
        due = time.monotonic() + 0.1
        if bar is None:
            from rich import progress

            columns = (progress.BarColumn(), progress.DownloadColumn(True), progress.TimeRemainingColumn())
            bar = progress.Progress(label, *columns, console=console, transient=True, auto_refresh=False)
            bar.add_task(label, total=total, completed=done)
            stack.enter_context(bar)
        bar.update(bar.task_ids[0], completed=done, refresh=True)

    with ExitStack() as stack:
        yield report
