"""Reads the requests that `wb runs` and the dashboard leave in a run's folder, for all ranks at once.

Only rank 0 reads the files. It broadcasts what it found, so every rank acts at the same step.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from workbench.nn.shards import exchange_device, rank_and_world
from workbench.runs import requests
from workbench.runs.layout import Attempt


@dataclass(frozen=True)
class PendingRequests:
    """What has been requested and not yet done."""

    stop: bool
    """Save a checkpoint and stop."""
    kill: bool
    """Stop without saving."""
    save: bool
    eval: bool
    lr: float | None
    """The new learning rate, if one was requested."""


class Inbox:
    """The requests to one attempt of a run. Each stays pending until `done` is called for its action."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self._pending: list[dict[str, Any]] = []  # empty except on rank 0

    def poll(self) -> PendingRequests:
        """Look for new requests. Call it on every rank: it broadcasts five numbers."""
        rank, world_size = rank_and_world()
        numbers = [0.0] * 5
        if rank == 0:
            self._pending += requests.take(self.attempt)
            newest = {request["action"]: request["value"] for request in self._pending}
            numbers = [
                self.attempt.request("stop").exists(),
                self.attempt.request("kill").exists(),
                "save" in newest,
                "eval" in newest,
                newest.get("set-lr", math.nan),
            ]
        if world_size > 1:
            message = torch.tensor(numbers, dtype=torch.float64, device=exchange_device())
            dist.broadcast(message, 0)
            numbers = message.tolist()
        stop, kill, save, evaluate, lr = numbers
        return PendingRequests(
            bool(stop), bool(kill), bool(save), bool(evaluate), None if math.isnan(lr) else lr
        )

    def done(self, action: str) -> list[dict[str, Any]]:
        """Mark the pending requests for `action` as served, and return them for the run's records."""
        if action == "stop":
            return [{"id": "stop", "action": action}]
        served = [request for request in self._pending if request["action"] == action]
        self._pending = [request for request in self._pending if request["action"] != action]
        return served
