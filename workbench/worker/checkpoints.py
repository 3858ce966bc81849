"""Saving checkpoints that are either whole or absent, and loading them on any number of ranks."""

import shutil
from argparse import Namespace
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

from workbench.dtypes import DTYPES
from workbench.errors import WorkbenchError
from workbench.files import remove, sync
from workbench.nn.shards import shape_of
from workbench.runs.checkpoints import Manifest, point_latest_at, prune
from workbench.runs.outcome import DISK_ADVICE
from workbench.worker.objectives.base import Objective

MOMENT_BYTES, MASTER_BYTES, OTHER_BYTES = 8, 4, 1 << 20


class Checkpoints:
    """Every method is called on all ranks."""

    def __init__(self, objective: Objective) -> None:
        context, self.objective, self.engine = objective.context, objective, objective.engine
        self.run, self.plan, self.keep = context.run, context.plan, context.settings.train.keep_checkpoints
        self.is_first_rank = dist.get_rank() == 0
        count = sum(
            shape_of(weight).numel() for weight in self.engine.module.parameters() if weight.requires_grad
        )
        self.model_bytes = count * DTYPES[self.plan.dtype].bytes + OTHER_BYTES
        masters = MASTER_BYTES if self.plan.zero_stage else 0
        weights = self.model_bytes if self.plan.zero_stage < 3 else OTHER_BYTES
        self.bytes = count * (MOMENT_BYTES + masters) + weights + objective.state_bytes

    def require_space(self, needed: int, purpose: str) -> None:
        free = shutil.disk_usage(self.run.path).free
        if self.is_first_rank and free < needed:
            sizes = f"needs {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB is free"
            message = f"not enough disk space: {purpose} {sizes}"
            raise WorkbenchError(message, where=self.run.path, fix=DISK_ADVICE)

    def save(self, step: int, updates: int) -> None:
        self.require_space(self.bytes, f"the checkpoint of step {step}")
        target = self.run.checkpoint(step)
        folder = self.run.checkpoint_folder / ".saving.tmp" / target.name
        self.engine.save(folder.parent, folder.name)
        self.objective.save_state(folder)
        # Each host flushes what it wrote.
        sync(*folder.iterdir())
        dist.barrier()
        if self.is_first_rank:
            files = {path.name: path.stat().st_size for path in sorted(folder.iterdir())}
            Manifest(step, self.plan.world_size, updates, None, files).write(folder)
            sync(folder)
            folder.rename(target)
            sync(target.parent)
            remove(folder.parent)
            point_latest_at(target)
            prune(self.run, self.keep)
        dist.barrier()

    def note_evaluation(self, step: int, loss: float) -> None:
        folder = self.run.checkpoint(step)
        if self.is_first_rank and folder.is_dir():
            replace(Manifest.read(folder), eval_loss=loss).write(folder)
            prune(self.run, self.keep)

    def load(self, step: int) -> Manifest:
        folder = self.run.checkpoint(step)
        manifest = Manifest.read(folder)
        self.objective.load_state(folder)
        if manifest.world_size == self.plan.world_size or self.plan.zero_stage == 0:
            self.engine.load(folder, universal=False)
            return manifest
        print(f"converting the checkpoint from {manifest.world_size} to {self.plan.world_size} ranks")
        self.require_space(2 * self.bytes, "converting the checkpoint")
        universal = self.run.checkpoint_folder / ".universal.tmp" / folder.name
        if self.is_first_rank:
            with chdir(folder.parent):  # the converter globs these paths
                _convert(Path(folder.name), universal.relative_to(folder.parent))
        dist.barrier()
        self.engine.load(universal, universal=True)
        dist.barrier()
        if self.is_first_rank:
            remove(universal.parent)
        return manifest


def _convert(source: Path, target: Path) -> None:
    from deepspeed.checkpoint import ds_to_universal

    ds_to_universal.main(
        Namespace(
            input_folder=str(source),
            output_folder=str(target),
            num_extract_workers=1,  # more would fork, which a process that holds a GPU must not
            num_merge_workers=1,
            keep_temp_folder=False,
            strict=True,
            inject_missing_state=True,
        )
    )
