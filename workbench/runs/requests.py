"""Asking a live run for something. A `request` record with the request's id says that it is done."""

import json
import math
import signal
import time
import uuid
from contextlib import suppress
from itertools import chain
from typing import Any

from workbench.errors import WorkbenchError
from workbench.files import write_text
from workbench.runs.job import Job
from workbench.runs.layout import Attempt, Run
from workbench.runs.lines import Tail, parse

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
ACTIONS = ("save", "eval", "set-lr")


def _is_rate(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


def send(attempt: Attempt, action: str, value: float | None = None) -> str:
    """Leave one of ACTIONS for the run's next pause between steps. Refuses what this run cannot do."""
    if action == "set-lr" and not _is_rate(value):
        raise WorkbenchError(f"{value} is not a learning rate", fix="Give 0 or more, such as 1e-5.")
    job = Job.read(attempt)
    is_own = job.settings["objective"] != "external"
    # One step at 1e5, typed for 1e-5, ruins the weights, and a resume would take it again.
    if is_own and value and value > max(1, job.settings["train"]["lr"]):
        raise WorkbenchError(
            f"{value:g} is too high for a learning rate", fix="Is a minus missing, as in 1e-5?"
        )
    is_older = is_own and "monitor" not in job.settings
    if reason := "an older wb started it; stop and resume it first" if is_older else job.refusals.get(action):
        raise WorkbenchError(f"it cannot take `{action}`: {reason}", where=attempt.run.name)
    request: dict[str, Any] = {"id": f"{time.time_ns()}-{uuid.uuid4().hex[:8]}", "action": action}
    if action == "set-lr":
        request["value"] = value
    attempt.inbox.mkdir(exist_ok=True)
    write_text(attempt.inbox / f"{request['id']}.json", json.dumps(request))
    return str(request["id"])


def take(attempt: Attempt) -> list[dict[str, Any]]:
    """The waiting requests, oldest first and each once. No trouble with them may end a run."""
    taken = []
    with suppress(OSError):
        for path in sorted(attempt.inbox.glob("[!.]*.json")):
            request = parse(path.read_bytes())
            path.unlink()
            action, value = request.get("action"), request.get("value")
            if action in ACTIONS and (action != "set-lr" or _is_rate(value)):
                taken.append({"id": path.stem, "action": action, "value": value})
    return taken


def rate_changes(run: Run) -> list[dict[str, Any]]:
    """The set-lr records that count, by step. Each replaces older ones that apply from a later step."""
    changes: list[dict[str, Any]] = []
    seen: set[str] = set()
    rate: float | None = None
    for attempt in run.attempts():
        before, rate = rate, Job.read(attempt).settings["train"]["lr"]
        if rate != before:  # a run with no checkpoint may start again with another train.lr
            changes = []
        written = chain.from_iterable(Tail(attempt.records).read())
        for record in (parse(line) for line in written if b'"set-lr"' in line):
            if record.pop("kind", None) == "request" and record["id"] not in seen:
                seen.add(record["id"])
                changes = [*(change for change in changes if change["step"] < record["step"]), record]
    return changes


def stop_on_signals(attempt: Attempt) -> None:
    """For every process of a run, since a scheduler may signal any or all of them."""

    def request_stop(*_: object) -> None:
        with suppress(OSError):
            attempt.request("stop").touch()

    for number in STOP_SIGNALS:
        signal.signal(number, request_stop)
