"""Start, resume and fork runs from the dashboard, by asking for flags and running `wb train --detach`."""

import asyncio
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from textual.app import App
from textual.widgets import Input

from workbench.config.root import runs_folder
from workbench.errors import WorkbenchError
from workbench.runs.create import check_name, free_name
from workbench.runs.job import Job
from workbench.runs.layout import Run
from workbench.runs.lines import parse
from workbench.runs.reader import RunReader
from workbench.tui.dialogs import FormDialog, TextScreen
from workbench.views.text import literal, printable

# -P: a file in the project's folder must not be taken for a module.
WB = [sys.executable, "-P", "-m", "workbench"]
COMMAND = [*WB, "train", "--detach", "--json"]
POLL_SECONDS = 0.2


@dataclass(frozen=True)
class _TrainResult:
    exit_code: int
    run: Run | None
    """The run that the command's JSON names, if it does."""
    messages: str
    """All that the command printed for people."""


async def _run_train(arguments: list[str], cwd: Path) -> _TrainResult:
    # With files for its output and a session of its own, it goes on if the dashboard is closed meanwhile.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        process = subprocess.Popen(
            [*COMMAND, *arguments],
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        while process.poll() is None:
            await asyncio.sleep(POLL_SECONDS)
        stdout.seek(0)
        stderr.seek(0)
        path = parse(stdout.read()).get("path")
        messages = stderr.read().decode(errors="replace").strip()
    return _TrainResult(process.returncode, Run(Path(path).resolve()) if path else None, messages)


def _should_show_messages(run: Run) -> bool:
    """Return whether a start that succeeded has said anything that the user should not miss."""
    # A pipeline's messages cover its other stages too, of which this run knows nothing.
    return run.stage_file.exists() or Job.read(run.attempts()[-1]).has_warnings


def _split_flags(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise WorkbenchError(str(error), fix="Write the flags as in a shell.") from None


def _flags_field() -> Input:
    return Input(placeholder="such as --steps 500 --set train.lr=1e-4")


def _starting_point(reader: RunReader, is_fork: bool) -> str:
    """Say from where a resume or a fork of this run would go on."""
    step = max(reader.run.checkpoints(), default=0)
    if reader.checkpoints_were_deleted:
        return "Its checkpoints have been deleted, so it cannot be continued."
    if not step:
        return "It has no checkpoint, so it starts again."
    text = f"It goes on from the checkpoint of step {step:,}."
    if is_fork and step >= reader.job.steps:
        text += " That is its last: give more --steps."
    return text


class Launcher:
    """Opens the forms that start a run in the folder `runs`, and calls `on_started` with each new run."""

    def __init__(self, app: App[Any], runs: Path, on_started: Callable[[Run], None]) -> None:
        self.app = app
        self.runs = runs
        self.on_started = on_started
        self.underway: list[str] = []
        """The headings of the launches whose `wb train` has not returned yet."""

    def ask_to_start(self) -> None:
        """Ask for a new run's name and flags, and start it."""
        heading = "Start a run"

        def accept(name: str, flags: str) -> None:
            arguments = []
            if name:
                check_name(self.runs, name)
                arguments = ["--name", name]
            self._launch(heading, arguments, flags)

        about = "It trains as wb.yaml says, with any flags of wb train."
        fields = {"name": Input(placeholder="the next free one"), "flags": _flags_field()}
        self.app.push_screen(FormDialog(heading, about, fields, accept))

    def ask_to_resume(self, reader: RunReader) -> None:
        """Ask for flags, and resume a run in its own folder."""
        if self._refuse_external(reader):
            return
        if reader.is_live or reader.status == "finished":
            self._warn(f"{reader.run.name} is {reader.status}. F forks it.")
            return
        heading = f"Resume {reader.run.name}"

        def accept(flags: str) -> None:
            self._launch(heading, ["--resume", str(reader.run.path)], flags)

        about = _starting_point(reader, is_fork=False)
        self.app.push_screen(FormDialog(heading, about, {"flags": _flags_field()}, accept))

    def ask_to_fork(self, reader: RunReader) -> None:
        """Ask for a name and flags, and continue a run under that name."""
        if self._refuse_external(reader):
            return
        heading = f"Fork {reader.run.name}"

        def accept(name: str, flags: str) -> None:
            check_name(self.runs, name)  # which refuses an empty one too: that would be a resume
            self._launch(heading, ["--resume", str(reader.run.path), "--name", name], flags)

        about = _starting_point(reader, is_fork=True)
        fields = {"name": Input(free_name(self.runs, f"{reader.run.name}-fork")), "flags": _flags_field()}
        self.app.push_screen(FormDialog(heading, about, fields, accept))

    def _warn(self, message: str) -> None:
        self.app.notify(printable(message), severity="warning", markup=False)

    def _refuse_external(self, reader: RunReader) -> bool:
        """Warn and return True if wb cannot continue the run, since another trainer recorded it."""
        if reader.is_external:
            self._warn(f"{reader.run.name} was written by another trainer, and only that can continue it.")
        return reader.is_external

    def _launch(self, heading: str, arguments: list[str], flags: str) -> None:
        self.app.run_worker(self._train_and_report(heading, arguments + _split_flags(flags)))

    async def _train_and_report(self, heading: str, arguments: list[str]) -> None:
        # In the user's own project the command runs where the user is, so that paths in flags mean the same.
        is_current_project = runs_folder().resolve() == self.runs.resolve()
        self.underway.append(heading)
        result = await _run_train(arguments, Path.cwd() if is_current_project else self.runs.parent)
        self.underway.remove(heading)

        if result.run:
            self.on_started(result.run)
        if result.exit_code:
            title = f"{heading}: it failed"
        elif result.run is None or _should_show_messages(result.run):  # with --slurm there is no run yet
            title = f"{heading}: what wb train said"
        else:
            return
        self.app.push_screen(TextScreen(printable(title), lambda _palette: literal(result.messages)))
