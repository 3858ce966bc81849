"""Serves the user's requests to a running job, and keeps a learning rate that was set by hand in force."""

import time
from typing import Any

import torch.distributed as dist

from workbench.config.schema import Train
from workbench.nn.inbox import Inbox, PendingRequests
from workbench.runs.layout import Attempt
from workbench.runs.requests import rate_changes
from workbench.schedule import learning_rate_after_change
from workbench.worker.run_writer import RunWriter


class Steering:
    """Serves `set-lr` itself, and passes the other requests to the loop. Call every method on all ranks."""

    def __init__(
        self, attempt: Attempt, writer: RunWriter, train: Train, steps: int, start_step: int
    ) -> None:
        self.writer = writer
        self.train = train
        self.steps = steps
        self._inbox = Inbox(attempt)
        shared: list[Any] = [rate_changes(attempt.run) if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(shared)
        self._changes: list[dict[str, Any]] = shared[0]
        """The `set-lr` requests of all attempts, in order. Each has a `value` and the `step` it followed."""
        for change in self._changes:
            print(f"the learning rate was set to {change['value']:g} by hand after step {change['step']}")
        # A harmful learning rate may have been set at the very step of the checkpoint. Looking at the inbox
        # before the first step lets the user replace it.
        if start_step:
            self._serve_set_lr(start_step)

    def learning_rate(self, step: int, scheduled: float) -> float:
        """Return the learning rate of `step`: `scheduled`, unless one was set by hand before that step."""
        for change in reversed(self._changes):
            if change["step"] < step:
                return learning_rate_after_change(
                    self.train, step, self.steps, change["step"], change["value"]
                )
        return scheduled

    def poll(self, step: int) -> PendingRequests:
        """Look for requests after `step`, and return those that the loop has to serve."""
        # An earlier attempt may have made a change after the checkpoint that this one resumed from. It is
        # recorded again, since readers drop an attempt's records past that checkpoint.
        for change in self._changes:
            if change["step"] == step:
                self.writer.record("request", **change)
        return self._serve_set_lr(step)

    def _serve_set_lr(self, step: int) -> PendingRequests:
        requested = self._inbox.poll()
        if requested.lr is not None and step < self.steps:
            earlier = [change for change in self._changes if change["step"] < step]
            self._changes = [*earlier, {"step": step, "value": requested.lr}]
            self.done("set-lr", step)
        return requested

    def is_stopping(self) -> bool:
        """Whether the run has been asked to stop."""
        return self._inbox.poll().stop

    def done(self, action: str, step: int) -> None:
        """Record that the pending requests for `action` were served after `step`."""
        for request in self._inbox.done(action):
            self.writer.record("request", step=step, **request, time=time.time())
            value = f" {request['value']:g}" if action == "set-lr" else ""
            print(f"step {step}: {action}{value}, on request")
            self.writer.flush()
