"""Showing a run while it lasts: the dashboard in a terminal, plain lines elsewhere."""

import os
import sys
import time

from rich.console import Console

from workbench.commands.output import print_error
from workbench.errors import WorkbenchError
from workbench.runs.outcome import resume_advice
from workbench.runs.reader import RunReader
from workbench.views import runs
from workbench.views.text import literal

POLL_SECONDS = 0.2
LINES_PER_RUN = 25
QUIET_SECONDS = 10


def has_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def print_lines(reader: RunReader, console: Console, quiet: bool = False) -> None:
    """Until the run ends: evenly spaced steps, every skip and evaluation, and no long silence."""
    every = max(reader.job.steps // LINES_PER_RUN, 1)
    shown = evaluated = reader.job.start_step
    last_line, status = time.monotonic(), ""
    while True:
        # The last entry is looked at again, since its evaluation arrives after it.
        for entry in [] if quiet else reader.metrics[max(shown - 1, 0) :]:
            step, lines = entry["step"], []
            is_due = step % every == 0 or step in (1, reader.job.steps) or entry["skipped"]
            if step > shown and (is_due or time.monotonic() - last_line > QUIET_SECONDS):
                lines.append(runs.step_line(reader, entry))
            if "eval_loss" in entry and step > evaluated:
                evaluated = step
                lines.append(f"step {step}: evaluation loss {entry['eval_loss']:.4f}")
                lines += [
                    f"  {name}: {loss:.4f}" for name, loss in entry.get("eval_loss_by_source", {}).items()
                ]
            for line in lines:
                console.print(literal(line), soft_wrap=True)
                last_line = time.monotonic()
        if reader.status == "stalled" != status and not quiet:
            console.print(literal(f"stalled: {reader.outcome.error}"), soft_wrap=True)
        shown, status = reader.step, reader.status
        if not reader.is_live:
            return
        time.sleep(POLL_SECONDS)
        reader.poll()


def print_report(reader: RunReader, console: Console) -> None:
    console.print(runs.report(reader), soft_wrap=True)
    if reader.outcome.error:
        print_error(WorkbenchError(reader.outcome.error, fix=reader.outcome.fix or ""))
    elif reader.status == "stopped":
        console.print(literal(resume_advice(reader.run)), soft_wrap=True)
