"""What a rank writes into the run's folder."""

import os
from collections.abc import Sequence
from typing import Any, Self

import torch.distributed as dist

from workbench.data.dataset import Example
from workbench.files import sync
from workbench.nn.batches import count_tokens
from workbench.runs import lines
from workbench.runs.layout import Attempt
from workbench.worker.monitors import Monitors


class RunWriter:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self._is_writer = dist.get_rank() == 0
        self._monitors = Monitors(attempt) if self._is_writer else None
        self._progress = (
            attempt.progress(int(os.environ["WB_NODE"])) if os.environ["LOCAL_RANK"] == "0" else None
        )

    def progress(self, saving: bool = False) -> None:
        if self._progress:
            self._progress.write_bytes(b"saving" if saving else b"")

    def record(self, kind: str, **values: Any) -> None:
        """A value of None is left out."""
        self.progress()
        if self._monitors:
            given = {name: value for name, value in values.items() if value is not None}
            lines.append(self.attempt.records, {"kind": kind, **given})
            self._monitors.write(kind, given)

    def parameters(self, columns: dict[str, Any]) -> None:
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
        if self._is_writer:
            columns = {
                "index": indices,
                "file": [example.file for example in examples],
                "line": [example.line for example in examples],
                "loss": losses,
                "tokens": [count_tokens([example]) for example in examples],
            }
            lines.append(
                self.attempt.rows, {"step": step, **columns, **({"reward": rewards} if rewards else {})}
            )

    def samples(self, step: int, kind: str, samples: list[dict[str, Any]]) -> None:
        if self._is_writer and samples:
            lines.append(self.attempt.samples, {"step": step, "kind": kind, "samples": samples})

    def flush(self) -> None:
        """Before a checkpoint, so that a power cut cannot leave it ahead of the curve."""
        if self._is_writer:
            sync(self.attempt.records)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if self._monitors:
            self._monitors.close(failed=error is not None)
