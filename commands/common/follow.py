"""Show a run while it lasts: the dashboard in a terminal, and plain lines elsewhere."""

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
from workbench.views.best import score_keys
from workbench.views.text import literal

POLL_SECONDS = 0.2
LINES_PER_RUN = 25
"""About this many evenly spaced steps of a run are printed."""
QUIET_SECONDS = 10
"""After this long without a line, the next step is printed whether or not it is due."""


def print_lines(reader: RunReader, console: Console, quiet: bool = False) -> None:
    """Print evenly spaced steps, every skipped step and every evaluation, until the run ends.

    With `quiet`, only wait for the end.
    """
    interval = max(reader.job.steps // LINES_PER_RUN, 1)
    last_seen_step = last_evaluated_step = reader.job.start_step
    last_print_time = time.monotonic()
    was_stalled = False
    warned: set[str] = set()
    awaits_baseline = not quiet and not reader.job.start_step and not reader.is_external
    while True:
        if reader.self_check and reader.is_live and not quiet:  # the final report repeats these
            for warning in reader.self_check.warnings:
                if warning not in warned:
                    warned.add(warning)
                    console.print(literal(f"warning: {warning}"), soft_wrap=True)

        if awaits_baseline and reader.baseline:
            awaits_baseline = False
            for line in _evaluation_lines(reader, "baseline", reader.baseline):
                console.print(literal(line), soft_wrap=True)

        # The last step seen is looked at again, since its evaluation arrives after it.
        start = bisect_left(reader.metrics, last_seen_step, key=lambda entry: entry["step"])
        entries = [] if quiet else reader.metrics[start:]
        for entry in entries:
            step = entry["step"]
            lines = []
            is_due = step % interval == 0 or step in (1, reader.job.steps) or entry["skipped"]
            if step > last_seen_step and (is_due or time.monotonic() - last_print_time > QUIET_SECONDS):
                lines.append(runs.step_line(reader, entry))
            if "eval_loss" in entry and step > last_evaluated_step:
                last_evaluated_step = step
                lines += _evaluation_lines(reader, f"step {step}", entry)
            for line in lines:
                console.print(literal(line), soft_wrap=True)
                last_print_time = time.monotonic()

        is_stalled = reader.status == "stalled"
        if is_stalled and not was_stalled and not quiet:
            console.print(literal(f"stalled: {reader.outcome.error}"), soft_wrap=True)
        was_stalled = is_stalled
        last_seen_step = reader.step
        if not reader.is_live:
            return
        time.sleep(POLL_SECONDS)
        reader.poll()


def _evaluation_lines(reader: RunReader, when: str, entry: dict[str, Any]) -> list[str]:
    keys = [key for key in ("eval_loss", "eval_accuracy", "eval_reward", *score_keys(reader)) if key in entry]
    values = ", ".join(f"{key.removeprefix('eval_')} {entry[key]:.4f}" for key in keys)
    if entry.get("eval_cut"):
        values += f" ({entry['eval_cut']:.1%} of the completions hit the token limit)"
    by_source = [f"  {source}: {loss:.4f}" for source, loss in entry.get("eval_loss_by_source", {}).items()]
    return [f"{when}: evaluation {values}", *by_source]


def print_report(reader: RunReader, console: Console) -> None:
    """Print a run's summary, followed by its error or by how to resume it."""
    console.print(runs.report(reader), soft_wrap=True)
    if reader.outcome.error:
        print_error(WorkbenchError(reader.outcome.error, fix=reader.outcome.fix or ""))
    elif reader.status == "stopped" and not reader.is_external:
        console.print(literal(resume_advice(reader.run)), soft_wrap=True)


class Interrupts:
    """Turns this process's signals into request files in a run's folder.

    The run's processes are in a session of their own, so the terminal's signals do not reach them. The first
    signal stops the run after its current step, and a second Ctrl-C ends it at once. Making an instance
    installs the handlers.
    """

    def __init__(self, attempt: Attempt, pipeline: Attempt | None = None) -> None:
        self.attempt = attempt
        self.pipeline = pipeline
        """The folder of the pipeline that the run is a stage of, which gets the same requests."""
        self.seen: set[int] = set()
        """The signals received so far."""
        self._replaced = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}

    def restore(self) -> None:
        """Put the earlier handlers back, for a command that goes on after the run has ended."""
        for number, handler in self._replaced.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _frame: object) -> None:
        if not self.seen:
            err.print("Stopping: saving after this step. Ctrl-C again ends it at once.")
        self.interrupt(number)

    def interrupt(self, number: int = signal.SIGINT) -> None:
        """Act as on the signal `number`. The dashboard calls this, since it reads Ctrl-C as a key."""
        is_second_ctrl_c = number == signal.SIGINT and number in self.seen
        for folder in (self.pipeline, self.attempt):
            if folder:
                folder.request("kill" if is_second_ctrl_c else "stop").touch()
        self.seen.add(number)


@dataclass(frozen=True)
class Display:
    """How `wb train` shows what it starts, as chosen by --detach, --no-tui and --json."""

    detach: bool
    no_tui: bool
    as_json: bool

    @property
    def console(self) -> Console:
        """Where text for people goes. Under --json, stdout is kept for the JSON."""
        return err if self.as_json else out

    def follow(self, attempt: Attempt, interrupts: Interrupts, quiet: bool) -> RunReader:
        """Show the attempt until it has ended or the user has left the dashboard. With --detach, do not wait.

        `quiet` leaves out the plain lines of its steps.
        """
        reader = RunReader(attempt.run)
        err.print(literal(f"Started {reader.run.name}: {runs.plan_summary(reader.job.plan)}"))
        if self.detach:
            return reader
        if self.no_tui or self.as_json or not has_terminal():
            print_lines(reader, self.console, quiet)
            return reader
        from workbench.tui.dashboard import Dashboard  # Textual is slow to import

        Dashboard([reader], exit_when_done=True, interrupt=interrupts.interrupt).run()
        reader.poll()
        return reader

    def conclude(self, reader: RunReader, interrupts: Interrupts | None = None) -> None:
        """Report how the run stands.

        Exit with 1 if it failed or is `lost`, which means that its supervisor died without recording an
        outcome. Exit with 130 if a signal to this command stopped it.
        """
        if reader.is_live:
            name = shlex.quote(reader.run.name)
            advice = f"It goes on: `wb watch {name}` shows it, `wb runs stop {name}` stops it."
            self.console.print(literal(advice), soft_wrap=True)
        else:
            print_report(reader, self.console)
        if self.as_json:
            print_json(reader.report())
        if reader.status in ("failed", "lost"):
            raise typer.Exit(1)
        if interrupts and interrupts.seen and reader.status == "stopped":
            raise typer.Exit(130)
