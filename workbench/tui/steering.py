"""Send requests to live runs from the dashboard, and tell the user when each has been served."""

from functools import partial
from typing import Any

from textual.app import App
from textual.binding import Binding
from textual.widgets import Input

from workbench.errors import WorkbenchError
from workbench.runs import requests
from workbench.runs.curves import Curves
from workbench.runs.reader import RunReader
from workbench.tui.dialogs import ChoiceDialog, FormDialog
from workbench.views.runs import request_done
from workbench.views.text import number, printable

# They are capitals, so that a stray key steers nothing. The banner shows them, and not the footer.
# A binding's id is the request's action.
STEERING_KEYS = [
    Binding("S", "steer('save')", "save", show=False, id="save", tooltip="Save a checkpoint now"),
    Binding("E", "steer('eval')", "eval", show=False, id="eval", tooltip="Evaluate now"),
    Binding("L", "steer('set-lr')", "lr", show=False, id="set-lr", tooltip="Change the learning rate"),
    Binding("X", "steer('stop')", "stop", show=False, id="stop", tooltip="Save and stop"),
]
_VERBS = {"save": "save", "eval": "evaluate", "set-lr": "change the learning rate"}


def can_steer(reader: RunReader, key: Binding) -> bool:
    """Return whether the run can serve the request of one of the `STEERING_KEYS`."""
    return reader.is_live and key.id not in reader.job.refusals


def is_stopping(reader: RunReader) -> bool:
    """Return whether anyone has asked the run to stop."""
    return reader.attempt.request("stop").exists()


def stop_question(reader: RunReader) -> str:
    """Return the sentence at the top of a dialog that offers to stop the run."""
    doing = "will save and stop after this step" if is_stopping(reader) else "is still training"
    return f"{reader.run.name} {doing}."


def stop_label(reader: RunReader) -> str:
    """Return the label of the button that calls `RequestSender.stop`."""
    return "End it unsaved" if is_stopping(reader) else "Save and stop"


class RequestSender:
    """Sends requests, and remembers each until its run has served it or has ended."""

    def __init__(self, app: App[Any]) -> None:
        self.app = app
        self._pending: dict[str, tuple[Curves, str]] = {}
        """The run and the action of each request that is not served yet, by its id."""
        self._stopping: set[Curves] = set()

    @property
    def awaited_runs(self) -> set[Curves]:
        """The runs that have yet to serve a request or to stop."""
        return {run for run, _ in self._pending.values()} | self._stopping

    def pending(self, run: Curves) -> list[str]:
        """List what a run was asked to do and has not done yet, as verbs."""
        verbs = [_VERBS[action] for asked_run, action in self._pending.values() if asked_run is run]
        return list(dict.fromkeys(verbs))

    def _notify(self, run: Curves, message: str, is_error: bool = True) -> None:
        text = printable(f"{run.reader.run.name}: {message}.")
        self.app.notify(text, severity="error" if is_error else "information", markup=False)

    def ask(self, run: Curves, action: str) -> None:
        """Act on a steering key: send the request, first ask the user for what it needs, or say why not."""
        reader = run.reader
        if not reader.is_live:
            self._notify(run, f"it is {reader.status}, so there is nothing to steer")
        elif reason := reader.job.refusals.get(action):
            self._notify(run, reason)
        elif action == "stop":
            dialog = ChoiceDialog(stop_question(reader), {"s": stop_label(reader)})
            self.app.push_screen(dialog, partial(self._stop_if_confirmed, run))
        elif action == "set-lr":
            about = f"It is {number(run.last('lr'), 3)} now."
            fields = {"new value": Input(placeholder="such as 1e-5")}
            accept = partial(self._send_learning_rate, run)
            self.app.push_screen(FormDialog("Change the learning rate", about, fields, accept))
        else:
            try:
                self._send(run, action)
            except WorkbenchError as error:
                self._notify(run, error.message)

    def _send_learning_rate(self, run: Curves, text: str) -> None:
        try:
            value = float(text)
        except ValueError:
            raise WorkbenchError(f"{text!r} is not a number", fix="Write it as 1e-5 or 0.00001.") from None
        self._send(run, "set-lr", value)

    def _send(self, run: Curves, action: str, value: float | None = None) -> None:
        try:
            request_id = requests.send(run.reader.attempt, action, value)
        except OSError as error:
            self._notify(run, f"the request could not be written: {error.strerror}")
        else:
            self._pending[request_id] = run, action

    def _stop_if_confirmed(self, run: Curves, key: str | None) -> None:
        if key:
            self.stop(run)

    def stop(self, run: Curves) -> bool:
        """Ask a run to save and stop, or the second time to end at once. Return whether it could be asked."""
        try:
            run.reader.attempt.request("kill" if is_stopping(run.reader) else "stop").touch()
        except OSError as error:
            self._notify(run, f"the request could not be written: {error.strerror}")
            return False
        self._stopping.add(run)
        return True

    def report_served(self) -> None:
        """Tell the user of each request that has been served or never will be, and then forget it."""
        for request_id, (run, action) in list(self._pending.items()):
            if record := run.reader.served(request_id):
                self._notify(run, request_done(run.reader, record), is_error=False)
                del self._pending[request_id]
            elif not run.reader.is_live:
                self._notify(run, f"it ended before it could {_VERBS[action]}")
                del self._pending[request_id]
        for run in list(self._stopping):
            reader = run.reader
            if not reader.is_live:
                self._stopping.remove(run)
                has_failed = bool(reader.outcome.error)
                self._notify(run, f"{reader.status} at step {reader.step:,}", is_error=has_failed)
