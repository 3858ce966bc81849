"""Writes a worker's records into the run's folder, which is how every other process learns of them."""

import os
from collections.abc import Sequence
from typing import Any, Self

import torch.distributed as dist

from workbench.data.dataset import Example
from workbench.files import sync
from workbench.nn.batches import count_tokens
from workbench.runs import lines
from workbench.runs.layout import Attempt
from workbench.scoring.rows import ScoredRow, write_rows
from workbench.worker.monitors import Monitors


class RunWriter:
    """Every rank calls these methods, and only rank 0 writes the records."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self._is_writer = dist.get_rank() == 0
        self._monitors = Monitors(attempt) if self._is_writer else None
        self._progress_file = None
        if os.environ["LOCAL_RANK"] == "0":  # one rank reports for each node
            self._progress_file = attempt.progress(int(os.environ["WB_NODE"]))

    def progress(self, saving: bool = False) -> None:
        """Tell the supervisor that the worker has not stalled, and whether it has begun a long save."""
        if self._progress_file:
            self._progress_file.write_bytes(b"saving" if saving else b"")

    def record(self, kind: str, **values: Any) -> None:
        """Append a step, evaluation, checkpoint or request to the attempt's records. None is left out."""
        self.progress()
        if self._monitors:
            given = {name: value for name, value in values.items() if value is not None}
            lines.append(self.attempt.records, {"kind": kind, **given})
            self._monitors.write(kind, given)

    def parameters(self, columns: dict[str, Any]) -> None:
        """Append a table of parameter statistics."""
        if self._is_writer:
            lines.append(self.attempt.parameters, columns)

    def rows(
        self,
        step: int,
        indices: list[int],
        examples: Sequence[Example],
        losses: list[float],
        rewards: list[float],
    ) -> None:
        """Record the step's examples, each with its source line, its own loss and any reward."""
        if not self._is_writer:
            return
        columns: dict[str, Any] = {
            "index": indices,
            "file": [example.file for example in examples],
            "line": [example.line for example in examples],
            "loss": losses,
            "tokens": [count_tokens([example]) for example in examples],
        }
        if rewards:
            columns["reward"] = rewards
        lines.append(self.attempt.rows, {"step": step, **columns})

    def held_out_rows(self, step: int, rows: Sequence[ScoredRow]) -> None:
        """Write the rows of the evaluation after `step`, atomically."""
        if self._is_writer:
            self.attempt.run.evaluation_folder.mkdir(exist_ok=True)
            write_rows(self.attempt.run.evaluation(step), rows)

    def samples(self, step: int, kind: str, samples: list[dict[str, Any]]) -> None:
        """Record completions. `kind` is `rollout` for those trained on, and `fixed` for those only shown."""
        if self._is_writer and samples:
            lines.append(self.attempt.samples, {"step": step, "kind": kind, "samples": samples})

    def flush(self) -> None:
        """Force the records to disk, so that after a power cut no checkpoint is ahead of the loss curve."""
        if self._is_writer:
            sync(self.attempt.records)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if self._monitors:
            self._monitors.close(failed=error is not None)
