"""Records another trainer's steps. Once it has begun, no trouble with the folder can end the training."""

import os
import socket
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from workbench.errors import WorkbenchError
from workbench.integrations.folder import Pulse, claim
from workbench.nn.inbox import Inbox
from workbench.nn.shards import rank_and_world
from workbench.nn.statistics import ParameterProbe
from workbench.nn.update_watch import UpdateWatch
from workbench.runs import lines
from workbench.runs.job import Job
from workbench.runs.layout import Attempt
from workbench.runs.liveness import Heartbeat
from workbench.runs.outcome import Outcome


def _from_every_rank(value: Any) -> list[Any]:
    values = [value] * rank_and_world()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def _is_measurable(model: torch.nn.Module) -> bool:
    """FSDP1's parameters are pieces of unknown tensors, and MPS has no float64."""
    return not any(
        hasattr(p, "_fsdp_flattened") or hasattr(p, "_is_flat_param") or p.is_mps or p.is_complex()
        for p in model.parameters()
    )


class ExternalRunWriter:
    """Made and called on every rank; rank 0 writes."""

    def __init__(
        self, folder: Path, job: Job, model: torch.nn.Module | None, check: Callable[[], None] = lambda: None
    ) -> None:
        self.rank, _ = rank_and_world()
        claimed: Attempt | WorkbenchError | None = None
        try:
            claimed = claim(folder, job) if self.rank == 0 else None
        except WorkbenchError as error:
            claimed = error
        ranks = _from_every_rank((claimed, socket.gethostname(), os.getpid()))
        self.attempt: Attempt = ranks[0][0]
        if isinstance(self.attempt, WorkbenchError):
            raise self.attempt
        pids = {rank: pid for rank, (_, host, pid) in enumerate(ranks) if host == ranks[0][1]}
        self._pulse = Pulse(self.attempt, pids, check)
        self.inbox = Inbox(self.attempt)
        self._probe = ParameterProbe(model) if model is not None and _is_measurable(model) else None
        self._watch: UpdateWatch | None = None
        self.last_step, self.is_closed = job.start_step, False
        self._busy_seconds, self._since = 0.0, time.perf_counter()
        if self._probe:
            self._append(self.attempt.parameters, self._probe.layout())
        if self.rank == 0:
            self._pulse.start()
            self.say(f"training from step {job.start_step + 1}; the trainer's own output is in its terminal")

    def _append(self, path: Path, record: dict[str, Any]) -> None:
        try:
            if self.rank == 0:
                lines.append(path, record)
        except OSError as error:
            warnings.warn(f"{path} cannot be written ({error.strerror}); training goes on", stacklevel=1)

    def say(self, text: str) -> None:
        with suppress(OSError), self.attempt.log(self.rank).open("a", errors="backslashreplace") as log:
            print(text, file=log)

    def progress(self, trained: bool = False) -> None:
        """The time since the last call was spent on steps, or else on evaluating or saving."""
        now = time.perf_counter()
        self._busy_seconds += now - self._since if trained else 0
        self._since, self._pulse.last_progress = now, time.monotonic()

    def record(self, kind: str, step: int, values: dict[str, Any]) -> None:
        given = {name: value for name, value in values.items() if value is not None}
        self._append(
            self.attempt.records, {"kind": kind, "step": step} | given | {"kind": kind, "step": step}
        )

    def step(self, step: int, values: dict[str, Any]) -> None:
        """`seconds` is the mean over the steps since the last one that was recorded."""
        seconds = self._busy_seconds / max(step - self.last_step, 1)
        self.record("step", step, {"skipped": False, "seconds": seconds} | values | {"time": time.time()})
        self.last_step, self._busy_seconds = step, 0.0

    def acknowledge(self, action: str, step: int) -> None:
        for request in self.inbox.done(action):
            self.record("request", step, request | {"time": time.time()})
            self.say(f"step {step}: {action}, on request")

    def watch(self, optimizer: Any) -> None:
        """Measure its next step for `statistics`. None: measure none."""
        if self._watch:
            self._watch.close()
        self._watch = UpdateWatch(optimizer) if self._probe and optimizer is not None else None

    def statistics(self, step: int, grad_norm: float | None) -> None:
        if self._probe:
            self._append(
                self.attempt.parameters, {"step": step} | self._probe.statistics(self._watch, grad_norm)
            )
        self.watch(None)

    def close(self, outcome: Outcome) -> None:
        self.watch(None)
        self._pulse.ended.set()
        with suppress(OSError):
            if (self.rank == 0 or outcome.error) and not self.attempt.outcome.exists():
                outcome.write(self.attempt.outcome)
            if self.rank == 0:  # the processes may live on, but no longer as its workers
                Heartbeat.now(self.attempt).write(self.attempt, 0)
        self.is_closed = True

    def abort(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt) or (isinstance(error, SystemExit) and not error.code):
            return self.close(Outcome("stopped"))
        self.say("".join(traceback.format_exception(error)))
        cause = f"{type(error).__name__}: {error}"[:400].rstrip(".")
        log = self.attempt.log(self.rank)
        self.close(Outcome("failed", f"rank {self.rank}: {cause}", f"The traceback is in {log}"))
