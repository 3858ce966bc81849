"""Asking a live run for something, and saying when it has been done."""

from functools import partial
from typing import Any

from textual.app import App
from textual.binding import Binding
from textual.widgets import Input

from workbench.errors import WorkbenchError
from workbench.runs import requests
from workbench.runs.curves import Curves
from workbench.runs.reader import RunReader
from workbench.tui.dialogs import Choice, Form
from workbench.views.runs import request_done
from workbench.views.text import number, printable

# Capitals, so that a slip of the finger steers nothing. The banner shows them.
KEYS = [
    Binding("S", "steer('save')", "save", False, id="save", tooltip="Save a checkpoint now"),
    Binding("E", "steer('eval')", "eval", False, id="eval", tooltip="Evaluate now"),
    Binding("L", "steer('set-lr')", "lr", False, id="set-lr", tooltip="Change the learning rate"),
    Binding("X", "steer('stop')", "stop", False, id="stop", tooltip="Save and stop"),
]
_VERBS = {"save": "save", "eval": "evaluate", "set-lr": "change the rate"}


def can_steer(reader: RunReader, key: Binding) -> bool:
    return reader.is_live and key.id not in reader.job.refusals


def is_stopping(reader: RunReader) -> bool:
    return reader.attempt.request("stop").exists()


def stop_answer(reader: RunReader) -> str:
    return "End it unsaved" if is_stopping(reader) else "Save and stop"


def state(reader: RunReader) -> str:
    doing = "will save and stop after this step" if is_stopping(reader) else "is still training"
    return f"{reader.run.name} {doing}."


class RequestSender:
    def __init__(self, app: App[Any]) -> None:
        self.app = app
        self._waiting: dict[str, tuple[Curves, str]] = {}
        self._stopping: set[Curves] = set()

    @property
    def runs(self) -> set[Curves]:
        """Those that owe an answer."""
        return {run for run, _ in self._waiting.values()} | self._stopping

    def awaited(self, run: Curves) -> list[str]:
        return list(dict.fromkeys(_VERBS[action] for asked, action in self._waiting.values() if asked is run))

    def _say(self, run: Curves, message: str, is_error: bool = True) -> None:
        text = printable(f"{run.reader.run.name}: {message}.")
        self.app.notify(text, severity="error" if is_error else "information", markup=False)

    def ask(self, run: Curves, action: str) -> None:
        reader = run.reader
        if not reader.is_live:
            self._say(run, f"it is {reader.status}, so there is nothing to steer")
        elif reason := reader.job.refusals.get(action):
            self._say(run, reason)
        elif action == "stop":
            question = Choice(state(reader), {"s": stop_answer(reader)})
            self.app.push_screen(question, partial(self._stop_if, run))
        elif action == "set-lr":
            about = f"It is {number(run.last('lr'), 3)} now."
            fields = {"new rate": Input(placeholder="such as 1e-5")}
            self.app.push_screen(Form("Change the learning rate", about, fields, partial(self._rate, run)))
        else:
            try:
                self._send(run, action)
            except WorkbenchError as error:
                self._say(run, error.message)

    def _rate(self, run: Curves, text: str) -> None:
        try:
            value = float(text)
        except ValueError:
            raise WorkbenchError(f"{text!r} is not a number", fix="Write it as 1e-5 or 0.00001.") from None
        self._send(run, "set-lr", value)

    def _send(self, run: Curves, action: str, value: float | None = None) -> None:
        try:
            self._waiting[requests.send(run.reader.attempt, action, value)] = run, action
        except OSError as error:
            self._say(run, f"the request could not be written: {error.strerror}")

    def _stop_if(self, run: Curves, answer: str | None) -> None:
        if answer:
            self.stop(run)

    def stop(self, run: Curves) -> bool:
        try:
            run.reader.attempt.request("kill" if is_stopping(run.reader) else "stop").touch()
        except OSError as error:
            self._say(run, f"the request could not be written: {error.strerror}")
            return False
        self._stopping.add(run)
        return True

    def confirm(self) -> None:
        """Report each request that has been served, or now never will be."""
        for identity, (run, action) in list(self._waiting.items()):
            if done := next((each for each in run.reader.requests if each.get("id") == identity), None):
                self._say(run, request_done(run.reader, done), is_error=False)
            elif not run.reader.is_live:
                self._say(run, f"it ended before it could {_VERBS[action]}")
            else:
                continue
            del self._waiting[identity]
        for run in [run for run in self._stopping if not run.reader.is_live]:
            self._stopping.remove(run)
            self._say(run, f"{run.reader.status} at step {run.reader.step:,}", bool(run.reader.outcome.error))
