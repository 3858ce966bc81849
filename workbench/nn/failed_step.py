"""The record of the non-finite step that ended a run. The worker writes it, and `wb doctor` replays it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from workbench.data.dataset import Example
from workbench.runs.layout import Run, read_json

FILE_NAME = "step.json"


def step_seed(run_seed: int, step: int, rank: int) -> int:
    """Return torch's seed for one rank's step. A resume or a replay thus gets the same dropout masks."""
    return int(np.random.SeedSequence([run_seed, step, rank]).generate_state(1)[0])


def _example_to_json(example: Example) -> dict[str, Any]:
    stored = {
        "input_ids": example.input_ids.tolist(),
        "labels": example.labels.tolist(),
        "file": example.file,
        "line": example.line,
    }
    if example.rejected:
        stored["rejected"] = _example_to_json(example.rejected)
    if example.is_good is not None:
        stored["is_good"] = example.is_good
    return stored


def _example_from_json(stored: dict[str, Any]) -> Example:
    ids, labels = np.array([stored["input_ids"], stored["labels"]], np.int64)
    rejected = _example_from_json(stored["rejected"]) if "rejected" in stored else None
    place = str(stored["file"]), int(stored["line"])
    return Example(ids, labels, *place, rejected=rejected, is_good=stored.get("is_good"))


@dataclass(frozen=True)
class FailedStep:
    """All that it takes, besides the weights, to run a step again."""

    step: int
    seed: int
    """The run's seed."""
    loss_scale: float | None
    """fp16's loss scale at that step. None in other dtypes."""
    examples: list[Example]
    """The step's examples on all ranks."""

    def write(self, folder: Path, objective: str, attempt: int) -> None:
        """Write the record into `folder`, with the number of the attempt that failed."""
        stored = {
            "step": self.step,
            "seed": self.seed,
            "loss_scale": self.loss_scale,
            "objective": objective,
            "attempt": attempt,
            "examples": [_example_to_json(example) for example in self.examples],
        }
        (folder / FILE_NAME).write_text(json.dumps(stored))

    @classmethod
    def read(cls, run: Run) -> "FailedStep":
        """Read the record in the run's replay folder. A damaged one raises a `WorkbenchError`."""

        def convert(stored: dict[str, Any]) -> FailedStep:
            examples = [_example_from_json(example) for example in stored["examples"]]
            if not examples:
                raise ValueError("a step has at least one example")
            loss_scale = None if stored["loss_scale"] is None else float(stored["loss_scale"])
            return cls(int(stored["step"]), int(stored["seed"]), loss_scale, examples)

        return read_json(run.replay / FILE_NAME, convert)
