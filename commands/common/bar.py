"""A progress bar on a terminal's stderr, for work that has several phases."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeRemainingColumn
from rich.table import Column

from workbench.commands.common.output import err
from workbench.commands.common.progress import logging_now_and_then
from workbench.views.text import printable


@contextmanager
def progress_bar(first: str, logs: bool = False) -> Iterator[Callable[[str, int, int], None]]:
    """Show a bar while the block runs. Yield a function that takes the phase, the count done and the total.

    A total of 0 is for a phase that counts nothing. With `logs`, and no terminal, lines are printed instead.
    """
    phase = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=50))
    columns = SpinnerColumn(), phase, BarColumn(), TextColumn("{task.fields[count]}"), TimeRemainingColumn()
    bar = Progress(*columns, console=err, transient=True, disable=not err.is_terminal)
    log = logging_now_and_then()
    shown = first
    task = bar.add_task(printable(first), total=None, count="")

    def advance(name: str, done: int, total: int) -> None:
        nonlocal shown, task
        if name != shown:  # a new task, so that the time left is estimated afresh
            bar.remove_task(task)
            shown, task = name, bar.add_task(printable(name), total=total or None, completed=done, count="")
        count = f"{done:,} of {total:,}" if total else ""
        bar.update(task, completed=done, count=count)
        if logs and not err.is_terminal:
            log(f"{name}: {count}" if count else name)

    with bar, redirect_stdout(sys.stderr):  # libraries log to stdout
        yield advance
