"""Requests to a run between its steps, and the learning rates that were set by hand in any attempt."""

import time
from typing import Any

import torch.distributed as dist

from workbench.config.schema import Train
from workbench.nn.inbox import Asked, Inbox
from workbench.runs.layout import Attempt
from workbench.runs.requests import rate_changes
from workbench.schedule import rate_after_change
from workbench.worker.recorder import RunWriter


class Steering:
    """Every method is called on all ranks."""

    def __init__(self, attempt: Attempt, recorder: RunWriter, train: Train, steps: int, start: int) -> None:
        self.recorder, self.train, self.steps = recorder, train, steps
        self._inbox = Inbox(attempt)
        shared: list[Any] = [rate_changes(attempt.run) if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(shared)
        self._changes: list[dict[str, Any]] = shared[0]
        for change in self._changes:
            print(f"the learning rate was set to {change['value']:g} by hand after step {change['step']}")
        if start:  # or a bad rate from this very step could not be undone
            self._serve(start)

    def rate(self, step: int, scheduled: float) -> float:
        for change in reversed(self._changes):
            if change["step"] < step:
                return rate_after_change(self.train, step, self.steps, change["step"], change["value"])
        return scheduled

    def poll(self, step: int) -> Asked:
        """After `step`. It serves set-lr, and leaves the rest to the loop."""
        for change in self._changes:
            if change["step"] == step:  # an earlier attempt's, which came after this one's checkpoint
                self.recorder.record("request", **change)
        return self._serve(step)

    def _serve(self, step: int) -> Asked:
        asked = self._inbox.poll()
        if asked.lr is not None and step < self.steps:
            earlier = [change for change in self._changes if change["step"] < step]
            self._changes = [*earlier, {"step": step, "value": asked.lr}]
            self.done("set-lr", step)
        return asked

    def is_stopping(self) -> bool:
        return self._inbox.poll().stop

    def done(self, action: str, step: int) -> None:
        for request in self._inbox.done(action):
            self.recorder.record("request", step=step, **request, time=time.time())
            value = f" {request['value']:g}" if action == "set-lr" else ""
            print(f"step {step}: {action}{value}, on request")
            self.recorder.flush()
