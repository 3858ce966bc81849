"""Ask a live run to save, evaluate, change its learning rate or stop.

A request is a file in the attempt's inbox, which the run takes between two steps. Once the run has served
it, it appends a record of the kind `request` with the same id, and the sender waits for that.
"""

import json
import math
import signal
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from workbench.errors import WorkbenchError
from workbench.files import write_text
from workbench.runs.job import Job
from workbench.runs.layout import Attempt, Run
from workbench.runs.lines import Tail, parse

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
ACTIONS = ("save", "eval", "set-lr")
"""What can be sent to the inbox. A stop is asked for by `Attempt.request`."""


def _is_learning_rate(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


def _check_request(attempt: Attempt, action: str, value: float | None) -> None:
    if action == "set-lr" and not _is_learning_rate(value):
        raise WorkbenchError(f"{value} is not a learning rate", fix="Give 0 or more, such as 1e-5.")
    job = Job.read(attempt)
    reason = job.refusals.get(action)
    if not job.is_external:
        # One step at 1e5, typed for 1e-5, ruins the weights, and a resume would take that step again.
        if value and value > max(1, job.settings["train"]["lr"]):
            raise WorkbenchError(
                f"{value:g} is too high for a learning rate", fix="Is a minus missing, as in 1e-5?"
            )
        if "monitor" not in job.settings:  # the versions without this section do not look in the inbox
            reason = "an older wb started it; stop and resume it first"
    if reason:
        raise WorkbenchError(f"it cannot take `{action}`: {reason}", where=attempt.run.name)


def send(attempt: Attempt, action: str, value: float | None = None) -> str:
    """Leave one of `ACTIONS` in the run's inbox, and return its id. Refuse what the run cannot do."""
    _check_request(attempt, action, value)
    request_id = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}"  # so that the files sort by age
    request: dict[str, Any] = {"id": request_id, "action": action}
    if action == "set-lr":
        request["value"] = value
    attempt.inbox.mkdir(exist_ok=True)
    write_text(attempt.inbox / f"{request_id}.json", json.dumps(request))
    return request_id


def take(attempt: Attempt) -> list[dict[str, Any]]:
    """Remove the waiting requests from the inbox and return them, oldest first.

    No trouble with a request may end a run, so a damaged one is dropped and disk errors are ignored.
    """
    taken = []
    with suppress(OSError):
        for path in sorted(attempt.inbox.glob("[!.]*.json")):
            request = parse(path.read_bytes())
            path.unlink()
            action = request.get("action")
            value = request.get("value")
            if action in ACTIONS and (action != "set-lr" or _is_learning_rate(value)):
                taken.append({"id": path.stem, "action": action, "value": value})
    return taken


def _set_lr_records(attempt: Attempt) -> Iterator[dict[str, Any]]:
    for lines in Tail(attempt.records).read():
        for line in lines:
            if b'"set-lr"' in line:  # which saves parsing every step's record
                record = parse(line)
                if record.pop("kind", None) == "request":
                    yield record


def rate_changes(run: Run) -> list[dict[str, Any]]:
    """Return the records of the learning-rate changes that a resume must repeat, in the order of their steps.

    A change replaces the older ones that were made at its step or a later one, before the run went back to
    a checkpoint.
    """
    changes: list[dict[str, Any]] = []
    seen_ids: set[str] = set()
    previous_lr: float | None = None
    for attempt in run.attempts():
        lr = Job.read(attempt).settings["train"]["lr"]
        if lr != previous_lr:  # a run with no checkpoint may start again with another train.lr
            changes = []
        previous_lr = lr
        for record in _set_lr_records(attempt):
            if record["id"] in seen_ids:  # a resume recorded it again when it repeated the change
                continue
            seen_ids.add(record["id"])
            changes = [change for change in changes if change["step"] < record["step"]]
            changes.append(record)
    return changes


def stop_on_signals(attempt: Attempt) -> None:
    """Turn `STOP_SIGNALS` into a request to save and stop.

    Every process of a run calls this, since a scheduler may signal any or all of them.
    """

    def request_stop(*_: object) -> None:
        with suppress(OSError):
            attempt.request("stop").touch()

    for number in STOP_SIGNALS:
        signal.signal(number, request_stop)
