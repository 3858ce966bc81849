"""What a run keeps when non-finite steps have failed it, so that the step can be replayed."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch.distributed as dist
from safetensors import SafetensorError

from workbench.data.dataset import Example
from workbench.files import atomic, remove
from workbench.runs.layout import Run, read_json

if TYPE_CHECKING:  # reading a step back needs no DeepSpeed
    from workbench.worker.objectives.base import Objective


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


def keep_for_replay(
    objective: "Objective", step: int, examples: Sequence[Example], scale: float | None
) -> None:
    """Called on every rank. A skipped step changes no weight, so they are still the last good ones."""
    run, settings = objective.context.run, objective.context.settings
    weights = objective.weights()
    if dist.get_rank() == 0:
        facts = {
            "step": step,
            "seed": settings.seed,
            "loss_scale": scale,
            "objective": settings.objective,
            "attempt": run.attempts()[-1].number,
            "examples": [*map(_described, examples)],
        }
        remove(run.replay)
        try:
            with atomic(run.replay) as folder:
                folder.mkdir()
                objective.model.save(folder / "model", weights)
                (folder / "step.json").write_text(json.dumps(facts))
        except (OSError, SafetensorError) as error:  # a full disk must not hide why the run failed
            print(f"step {step} could not be kept for `wb doctor`: {error}")
    dist.barrier()
