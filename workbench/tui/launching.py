"""Starting, resuming and forking runs, by running `wb train --detach`."""

import asyncio
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from textual.app import App
from textual.widgets import Input

from workbench.config.root import runs_folder
from workbench.errors import WorkbenchError
from workbench.runs.create import check_name, free_name
from workbench.runs.layout import Run
from workbench.runs.lines import parse
from workbench.runs.reader import RunReader
from workbench.tui.dialogs import Form, Page
from workbench.views.text import literal, printable

# -P: a file in the project's folder must not be taken for a module.
COMMAND = [sys.executable, "-P", "-m", "workbench", "train", "--detach", "--json"]
POLL_SECONDS = 0.2


class Launcher:
    def __init__(self, app: App[Any], folder: Path, started: Callable[[Run], None]) -> None:
        self.app, self.folder, self.started = app, folder, started
        self.underway: list[str] = []

    def new(self) -> None:
        name = Input(placeholder="the next free one")
        self._ask("Start a run", "It trains as wb.yaml says, with any flags of wb train.", [], name)

    def resume(self, reader: RunReader, fork: bool) -> None:
        name, saved = reader.run.name, max(reader.run.checkpoints(), default=0)
        refusals = {
            "was written by another trainer, and only that can continue it": reader.is_external,
            f"is {reader.status}. F forks it": not fork and (reader.is_live or reader.status == "finished"),
        }
        if refusal := next((reason for reason, applies in refusals.items() if applies), None):
            return self.app.notify(printable(f"{name} {refusal}."), severity="warning", markup=False)
        about = (
            f"It goes on from the checkpoint of step {saved:,}."
            if saved
            else "It has no checkpoint, so it starts again."
        )
        if fork and saved and saved >= reader.job.steps:
            about += " That is its last: give more --steps."
        field = Input(free_name(self.folder, f"{name}-fork")) if fork else None
        self._ask(f"{'Fork' if fork else 'Resume'} {name}", about, ["--resume", str(reader.run.path)], field)

    def _ask(self, heading: str, about: str, arguments: list[str], name_field: Input | None) -> None:
        def accept(*values: str) -> None:
            name = values[0] if name_field else ""
            if name or (name_field and arguments):  # a fork with no name would be a resume
                check_name(self.folder, name)
            try:
                flags = shlex.split(values[-1])
            except ValueError as error:
                raise WorkbenchError(str(error), fix="Write the flags as in a shell.") from None
            self.app.run_worker(
                self._launch(heading, [*arguments, *(["--name", name] if name else []), *flags])
            )

        fields = {"flags": Input(placeholder="such as --steps 500 --set train.lr=1e-4")}
        self.app.push_screen(
            Form(heading, about, ({"name": name_field} if name_field else {}) | fields, accept)
        )

    async def _launch(self, heading: str, arguments: list[str]) -> None:
        here = Path.cwd() if runs_folder().resolve() == self.folder.resolve() else self.folder.parent
        self.underway.append(heading)
        # Files and a session of its own, so that it goes on if the dashboard is closed meanwhile.
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            process = subprocess.Popen(
                [*COMMAND, *arguments],
                cwd=here,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
            while process.poll() is None:
                await asyncio.sleep(POLL_SECONDS)
            out.seek(0)
            err.seek(0)
            path, said = parse(out.read()).get("path"), err.read().decode(errors="replace").strip()
        self.underway.remove(heading)
        if path:
            self.started(Run(Path(path).resolve()))
        if process.returncode or not path or "warning: " in said:
            title = f"{heading}: {'it failed' if process.returncode else 'what wb train said'}"
            self.app.push_screen(Page(printable(title), lambda _: literal(said)))
