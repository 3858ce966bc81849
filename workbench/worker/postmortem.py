"""What a run keeps when non-finite steps have failed it, so that the step can be replayed."""

import json
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from workbench.data.dataset import Example
from workbench.files import remove, write_text
from workbench.worker.objectives.base import Objective


def _described(example: Example) -> dict[str, Any]:
    tokens = {"input_ids": example.input_ids.tolist(), "labels": example.labels.tolist()}
    rejected = {"rejected": _described(example.rejected)} if example.rejected else {}
    return tokens | {"file": example.file, "line": example.line} | rejected


def keep_for_replay(
    objective: Objective, step: int, examples: Sequence[Example], scale: float | None
) -> None:
    """Called on every rank. A skipped step changes no weight, so they are still the last good ones."""
    folder, settings = objective.context.run.replay, objective.context.settings
    weights = objective.weights()
    if dist.get_rank() == 0:
        remove(folder)
        folder.mkdir()
        objective.model.save(folder / "model", weights)
        facts = {"step": step, "seed": settings.seed, "loss_scale": scale, "objective": settings.objective}
        write_text(folder / "step.json", json.dumps(facts | {"examples": [*map(_described, examples)]}))
    dist.barrier()
