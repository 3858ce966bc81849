"""Showing a run while it lasts: the dashboard in a terminal, plain lines elsewhere."""

import shlex
import signal
import time
from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

import typer
from rich.console import Console

from workbench.commands.common.output import err, has_terminal, out, print_error, print_json
from workbench.errors import WorkbenchError
from workbench.runs.layout import Attempt
from workbench.runs.outcome import resume_advice
from workbench.runs.reader import RunReader
from workbench.runs.requests import STOP_SIGNALS
from workbench.views import runs
from workbench.views.text import literal

POLL_SECONDS = 0.2
LINES_PER_RUN = 25
QUIET_SECONDS = 10


def _evaluation_line(entry: dict[str, Any]) -> str:
    names = [name for name in ("loss", "accuracy", "reward") if f"eval_{name}" in entry]
    return f"step {entry['step']}: evaluation " + ", ".join(
        f"{name} {entry[f'eval_{name}']:.4f}" for name in names
    )


def print_lines(reader: RunReader, console: Console, quiet: bool = False) -> None:
    """Until the run ends: evenly spaced steps, every skip and evaluation, and no long silence."""
    every = max(reader.job.steps // LINES_PER_RUN, 1)
    shown = evaluated = reader.job.start_step
    last_line, status = time.monotonic(), ""
    while True:
        # The last entry is looked at again, since its evaluation arrives after it.
        start = bisect_left(reader.metrics, shown, key=lambda entry: entry["step"])
        for entry in [] if quiet else reader.metrics[start:]:
            step, lines = entry["step"], []
            is_due = step % every == 0 or step in (1, reader.job.steps) or entry["skipped"]
            if step > shown and (is_due or time.monotonic() - last_line > QUIET_SECONDS):
                lines.append(runs.step_line(reader, entry))
            if "eval_loss" in entry and step > evaluated:
                evaluated = step
                lines.append(_evaluation_line(entry))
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
    elif reader.status == "stopped" and not reader.is_external:
        console.print(literal(resume_advice(reader.run)), soft_wrap=True)


class Interrupts:
    """The first signal stops the run after its step. A second Ctrl-C ends it at once."""

    def __init__(self, attempt: Attempt, pipeline: Attempt | None = None) -> None:
        self.attempt, self.pipeline = attempt, pipeline
        self.seen: set[int] = set()
        for number in STOP_SIGNALS:
            signal.signal(number, self._handle)

    def _handle(self, number: int, _frame: object) -> None:
        if not self.seen:
            err.print("Stopping: saving after this step. Ctrl-C again ends it at once.")
        self.interrupt(number)

    def interrupt(self, number: int = signal.SIGINT) -> None:
        for folder in filter(None, [self.pipeline, self.attempt]):
            folder.request("kill" if number == signal.SIGINT and number in self.seen else "stop").touch()
        self.seen.add(number)


@dataclass(frozen=True)
class Showing:
    """How `wb train` was asked to show what it starts."""

    detach: bool
    no_tui: bool
    as_json: bool

    @property
    def console(self) -> Console:
        return err if self.as_json else out

    def follow(self, attempt: Attempt, interrupts: Interrupts, quiet: bool) -> RunReader:
        """Returns when the run has ended, or the user has left it."""
        reader = RunReader(attempt.run)
        err.print(literal(f"Started {reader.run.name}: {runs.setup(reader.job.plan)}"))
        if not (self.detach or self.no_tui or self.as_json) and has_terminal():
            from workbench.tui.dashboard import Dashboard

            Dashboard([reader], exit_when_done=True, interrupt=interrupts.interrupt).run()
            reader.poll()
        elif not self.detach:
            print_lines(reader, self.console, quiet)
        return reader

    def conclude(self, reader: RunReader, interrupts: Interrupts | None = None) -> None:
        name = shlex.quote(reader.run.name)
        if reader.is_live:
            self.console.print(
                literal(f"It goes on: `wb watch {name}` shows it, `wb runs stop {name}` stops it."),
                soft_wrap=True,
            )
        else:
            print_report(reader, self.console)
        if self.as_json:
            print_json(reader.report())
        if reader.status in ("failed", "lost"):
            raise typer.Exit(1)
        if interrupts and interrupts.seen and reader.status == "stopped":
            raise typer.Exit(130)
