"""The record of a step whose loss or gradient was not finite, which `wb doctor` replays."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.data.dataset import Example
from workbench.runs.layout import Run, read_json


def _described(example: Example) -> dict[str, Any]:
    tokens = {"input_ids": example.input_ids.tolist(), "labels": example.labels.tolist()}
    rejected = {"rejected": _described(example.rejected)} if example.rejected else {}
    return tokens | {"file": example.file, "line": example.line} | rejected


def _example(described: dict[str, Any]) -> Example:
    ids, labels = np.array([described["input_ids"], described["labels"]], np.int64)
    rejected = _example(described["rejected"]) if "rejected" in described else None
    return Example(ids, labels, str(described["file"]), int(described["line"]), rejected=rejected)


@dataclass(frozen=True)
class FailedStep:
    step: int
    seed: int
    loss_scale: float | None
    examples: list[Example]

    def torch_seed(self, rank: int) -> int:
        return int(np.random.SeedSequence([self.seed, self.step, rank]).generate_state(1)[0])

    @classmethod
    def read(cls, run: Run) -> "FailedStep":
        def convert(kept: dict[str, Any]) -> FailedStep:
            first, *others = map(_example, kept["examples"])
            scale = kept["loss_scale"] and float(kept["loss_scale"])
            return cls(int(kept["step"]), int(kept["seed"]), scale, [first, *others])

        return read_json(run.replay / "step.json", convert)
