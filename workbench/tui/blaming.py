"""Runs `wb blame` on a held-out row from the dashboard, and shows its progress and its ranking."""

import asyncio
import json
import os
import subprocess
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from rich.console import Group, RenderableType
from textual.app import App

from workbench.runs.best import stored_steps
from workbench.runs.reader import RunReader
from workbench.scoring.rows import ScoredRow
from workbench.tui.dialogs import ChoiceDialog, TextScreen
from workbench.tui.launching import WB
from workbench.views import blame
from workbench.views.text import inline, literal

MAX_RESPONSE_CHARACTERS = 20_000
"""A longer completion is past the limit of `wb blame` anyway, and might not fit on a command line."""
LINES_SHOWN = 12
"""How many of the command's last lines of progress, or of its error, are shown."""


class BlameScreen(TextScreen):
    """Runs the command while it is open. Leaving it ends the command."""

    def __init__(self, title: str, arguments: Sequence[str]) -> None:
        super().__init__(title, lambda _palette: self._content)
        self._arguments = arguments
        self._content: RenderableType = literal("Loading the model")

    def on_mount(self) -> None:
        self.run_worker(self._run())

    def _show(self, content: RenderableType) -> None:
        self._content = content
        self.body.show()

    async def _run(self) -> None:
        process = await asyncio.create_subprocess_exec(
            *WB, "blame", *self._arguments, "--json",
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE,
        )  # fmt: skip
        assert process.stdout and process.stderr
        output = asyncio.ensure_future(process.stdout.read())
        last_lines: deque[RenderableType] = deque(maxlen=LINES_SHOWN)
        try:
            async for line in process.stderr:
                last_lines.append(literal(line.decode(errors="replace").rstrip()))
                self._show(Group(*last_lines))
            if await process.wait() == 0:
                found = json.loads(await output)
                warnings = [literal(f"warning: {text}", "yellow") for text in found["warnings"]]
                self._show(Group(*warnings, blame.ranking(found)))
            else:
                self._show(Group(*last_lines, literal("wb blame did not finish.", "bold")))
        finally:
            with suppress(ProcessLookupError):
                process.kill()


def ask_to_blame(app: App[Any], reader: RunReader, step: int, row: ScoredRow) -> None:
    """Blame the row's completion, on the weights of its evaluation's step or else on the run's newest."""
    if step == 0:
        app.notify("This is the baseline, which no row had taught yet. Choose a later evaluation.")
        return
    place = f"{row.file}:{row.line}"
    arguments = [os.path.abspath(reader.run.path), f"--row={place}"]
    if row.completion and row.completion.strip():
        arguments.append("--response=" + row.completion[:MAX_RESPONSE_CHARACTERS].replace("\0", ""))
    if step in stored_steps(reader.run):
        arguments.append(f"--step={step}")

    def start(answer: str | None = "y") -> None:
        if answer:
            app.push_screen(BlameScreen(inline(f"what taught {place}").plain, arguments))

    if reader.is_live:
        question = (
            "This loads another copy of the model beside the live run, which may then run out of memory."
        )
        app.push_screen(ChoiceDialog(question, {"y": "Go on"}), start)
    else:
        start()
