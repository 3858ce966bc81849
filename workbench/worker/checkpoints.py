"""Checkpoints that are either whole or absent."""

import shutil

import torch.distributed as dist

from workbench.files import write_text
from workbench.runs.layout import Run
from workbench.worker.engine import Engine


def save_checkpoint(engine: Engine, run: Run, step: int) -> None:
    target = run.checkpoint(step)
    staging = target.parent / ".saving"
    engine.save(staging, target.name)
    dist.barrier()
    if dist.get_rank() == 0:
        (staging / target.name).rename(target)
        shutil.rmtree(staging)
        write_text(target.parent / "latest", target.name)  # DeepSpeed's own tools start from this file
    dist.barrier()
