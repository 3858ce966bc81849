"""What a rank writes into the run's folder."""

import os
from typing import Any

import torch.distributed as dist

from workbench.files import sync
from workbench.runs import lines
from workbench.runs.layout import Attempt


class Recorder:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self._is_writer = dist.get_rank() == 0
        self._progress = (
            attempt.progress(int(os.environ["WB_NODE"])) if os.environ["LOCAL_RANK"] == "0" else None
        )

    def progress(self, saving: bool = False) -> None:
        if self._progress:
            self._progress.write_bytes(b"saving" if saving else b"")

    def record(self, kind: str, **values: Any) -> None:
        """A value of None is left out."""
        self.progress()
        if self._is_writer:
            given = {name: value for name, value in values.items() if value is not None}
            lines.append(self.attempt.records, {"kind": kind, **given})

    def parameters(self, columns: dict[str, Any]) -> None:
        if self._is_writer:
            lines.append(self.attempt.parameters, columns)

    def flush(self) -> None:
        """Before a checkpoint, so that a power cut cannot leave it ahead of the curve."""
        if self._is_writer:
            sync(self.attempt.records)
