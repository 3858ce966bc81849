"""Writes another trainer's steps, statistics and outcome into a run's folder.

Once training has begun, no trouble with the folder raises: recording must never end the training.
"""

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
from workbench.integrations.folder import HeartbeatThread, start_attempt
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
    _, world_size = rank_and_world()
    values = [value] * world_size
    if world_size > 1:
        dist.all_gather_object(values, value)
    return values


def _start_on_all_ranks(folder: Path, job: Job) -> tuple[Attempt, dict[int, int]]:
    """Start the attempt on rank 0. Return it on every rank, with the pid of each rank on rank 0's host."""
    rank, _ = rank_and_world()
    result: Attempt | WorkbenchError | None = None
    if rank == 0:
        try:
            result = start_attempt(folder, job)
        except WorkbenchError as error:  # every rank must raise it, or the others would wait for ever
            result = error
    gathered = _from_every_rank((result, socket.gethostname(), os.getpid()))
    attempt, first_host, _ = gathered[0]
    if isinstance(attempt, WorkbenchError):
        raise attempt
    return attempt, {index: pid for index, (_, host, pid) in enumerate(gathered) if host == first_host}


def is_flattened_by_fsdp(parameter: torch.Tensor) -> bool:
    """Whether FSDP1 has made this parameter a flat buffer, or a piece of one.

    Only these private marks tell: the model that a trainer hands over may lie inside FSDP's wrapper.
    """
    return hasattr(parameter, "_fsdp_flattened") or hasattr(parameter, "_is_flat_param")


def _can_take_statistics(model: torch.nn.Module) -> bool:
    """Tell whether statistics can be taken. They need each tensor's real shape, and real sums in float64.

    FSDP1 hides the shapes, and Apple's MPS has no float64.
    """
    return not any(
        is_flattened_by_fsdp(weight) or weight.is_mps or weight.is_complex() for weight in model.parameters()
    )


class ExternalRunWriter:
    """One attempt of another trainer's run. Make and call it on every rank; rank 0 writes the records."""

    def __init__(
        self,
        folder: Path,
        job: Job,
        model: torch.nn.Module | None,
        on_poll: Callable[[], None] = lambda: None,
    ) -> None:
        """Without `model` there are no parameter statistics. Rank 0's heartbeat thread calls `on_poll`."""
        self._rank, _ = rank_and_world()
        self._attempt, pids = _start_on_all_ranks(folder, job)
        self.inbox = Inbox(self._attempt)
        self.last_step = job.start_step
        """The last step that was recorded."""
        self.is_closed = False
        self._heartbeat = HeartbeatThread(self._attempt, pids, on_poll)
        self._probe = ParameterProbe(model) if model is not None and _can_take_statistics(model) else None
        self._update_watch: UpdateWatch | None = None
        self._training_seconds = 0.0  # since `last_step`
        self._last_mark = time.perf_counter()
        if self._probe:
            self._append(self._attempt.parameters, self._probe.layout())
        if self._rank == 0:
            self._heartbeat.start()
            self.log(f"training from step {job.start_step + 1}; the trainer's own output is in its terminal")

    def _append(self, path: Path, record: dict[str, Any]) -> None:
        if self._rank != 0:
            return
        try:
            lines.append(path, record)
        except OSError as error:
            warnings.warn(f"{path} cannot be written ({error.strerror}); training goes on", stacklevel=1)

    def log(self, text: str) -> None:
        """Append a line to this rank's log."""
        with suppress(OSError), self._attempt.log(self._rank).open("a", errors="backslashreplace") as file:
            print(text, file=file)

    def mark_progress(self, was_training: bool = False) -> None:
        """Note that the run has not stalled.

        With `was_training`, the time since the last call counts towards the steps' `seconds`. Without it,
        that time went on something else, such as evaluating or saving.
        """
        now = time.perf_counter()
        if was_training:
            self._training_seconds += now - self._last_mark
        self._last_mark = now
        self._heartbeat.last_progress = time.monotonic()

    def record(self, kind: str, step: int, values: dict[str, Any]) -> None:
        """Append a record of this kind, without the values that are None."""
        identity = {"kind": kind, "step": step}
        known = {name: value for name, value in values.items() if value is not None}
        # `identity` comes first in the line, and also wins over a metric that has one of its names.
        self._append(self._attempt.records, identity | known | identity)

    def record_step(self, step: int, metrics: dict[str, Any]) -> None:
        """Record a step. Its `seconds` is the mean over the steps since the last one that was recorded."""
        seconds = self._training_seconds / max(step - self.last_step, 1)
        self.record("step", step, {"skipped": False, "seconds": seconds} | metrics | {"time": time.time()})
        self.last_step = step
        self._training_seconds = 0.0

    def acknowledge(self, action: str, step: int) -> None:
        """Record that the pending requests for `action` have been served, which `wb runs` waits for."""
        for request in self.inbox.done(action):
            self.record("request", step, request | {"time": time.time()})
            self.log(f"step {step}: {action}, on request")

    def watch_update(self, optimizer: Any) -> None:
        """Measure the optimizer's next update, for `record_statistics`. With None, stop measuring."""
        if self._update_watch:
            self._update_watch.close()
        self._update_watch = UpdateWatch(optimizer) if self._probe and optimizer is not None else None

    def record_statistics(self, step: int, grad_norm: float | None) -> None:
        """Record each parameter's statistics. `grad_norm` is the whole gradient's norm before clipping."""
        if self._probe:
            statistics = self._probe.statistics(self._update_watch, grad_norm)
            self._append(self._attempt.parameters, {"step": step} | statistics)
        self.watch_update(None)

    def close(self, outcome: Outcome) -> None:
        """End the attempt. Rank 0 writes the outcome, unless a rank that failed has already written one."""
        self.watch_update(None)
        self._heartbeat.ended.set()
        with suppress(OSError):
            if (self._rank == 0 or outcome.error) and not self._attempt.outcome.exists():
                outcome.write(self._attempt.outcome)
            if self._rank == 0:
                # The last heartbeat lists no workers: the processes may live on, but they have left this run.
                Heartbeat.now(self._attempt).write(self._attempt, 0)
        self.is_closed = True

    def abort(self, error: BaseException) -> None:
        """End the attempt after an exception: as stopped after Ctrl-C or a clean exit, and else as failed."""
        if isinstance(error, KeyboardInterrupt) or (isinstance(error, SystemExit) and not error.code):
            self.close(Outcome("stopped"))
            return
        self.log("".join(traceback.format_exception(error)))
        cause = f"{type(error).__name__}: {error}"[:400].rstrip(".")
        fix = f"The traceback is in {self._attempt.log(self._rank)}"
        self.close(Outcome("failed", f"rank {self._rank}: {cause}", fix))
