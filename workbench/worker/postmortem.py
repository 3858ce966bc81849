"""What a run keeps when non-finite steps have failed it, so that the step can be replayed."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch.distributed as dist
from safetensors import SafetensorError

from workbench.data.dataset import Example
from workbench.files import atomic, remove
from workbench.nn.failed_step import _described

if TYPE_CHECKING:  # reading a step back needs no DeepSpeed
    from workbench.worker.objectives.base import Objective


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
