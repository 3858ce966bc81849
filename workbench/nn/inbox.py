"""The requests left for a run, as every rank must see them at the same step."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from workbench.nn.shards import exchange_device, rank_and_world
from workbench.runs import requests
from workbench.runs.layout import Attempt


@dataclass(frozen=True)
class Asked:
    stop: bool
    kill: bool
    save: bool
    eval: bool
    lr: float | None


class Inbox:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self._waiting: list[dict[str, Any]] = []  # on rank 0

    def poll(self) -> Asked:
        """What is asked and not yet done. Called on every rank: one broadcast of five numbers."""
        rank, world = rank_and_world()
        numbers = [0.0] * 5
        if rank == 0:
            self._waiting += requests.take(self.attempt)
            newest = {request["action"]: request["value"] for request in self._waiting}
            flags = [
                *(self.attempt.request(what).exists() for what in ("stop", "kill")),
                "save" in newest,
                "eval" in newest,
            ]
            numbers = [*flags, newest.get("set-lr", math.nan)]
        if world > 1:
            message = torch.tensor(numbers, dtype=torch.float64, device=exchange_device())
            dist.broadcast(message, 0)
            numbers = message.tolist()
        stop, kill, save, evaluate, lr = numbers
        return Asked(bool(stop), bool(kill), bool(save), bool(evaluate), None if math.isnan(lr) else lr)

    def done(self, action: str) -> list[dict[str, Any]]:
        """The requests that this answers, for the record."""
        if action == "stop":
            return [{"id": "stop", "action": action}]
        answered = [request for request in self._waiting if request["action"] == action]
        self._waiting = [request for request in self._waiting if request["action"] != action]
        return answered
