"""Saves checkpoints atomically, and loads them on any number of ranks."""

import shutil
from argparse import Namespace
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

from workbench.config.optimizers import OPTIMIZERS
from workbench.dtypes import DTYPES
from workbench.errors import WorkbenchError
from workbench.files import remove, sync
from workbench.nn.shards import shape_of
from workbench.runs.checkpoints import Manifest, point_latest_at, prune
from workbench.runs.outcome import DISK_ADVICE
from workbench.worker.objectives.base import Objective
from workbench.worker.optimizers.base import layer_matrices

MASTER_BYTES = 4
"""For each trained parameter: ZeRO's fp32 master weight."""
METADATA_BYTES = 1 << 20


class Checkpoints:
    """A run's checkpoints. Call every method on all ranks."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.engine = objective.engine
        self.run = objective.context.run
        self.plan = objective.context.plan
        self.keep = objective.context.settings.train.keep_checkpoints
        self.is_first_rank = dist.get_rank() == 0
        count = sum(
            shape_of(weight).numel() for weight in self.engine.module.parameters() if weight.requires_grad
        )
        self.model_bytes = count * DTYPES[self.plan.dtype].bytes + METADATA_BYTES
        """About the size of the final model."""
        masters = MASTER_BYTES if self.plan.zero_stage else 0
        # Under ZeRO-3 the master weights are the only copy.
        weights = self.model_bytes if self.plan.zero_stage < 3 else METADATA_BYTES
        matrices = {matrix for matrix in layer_matrices(self.engine.module) if matrix.requires_grad}
        optimizer = OPTIMIZERS[objective.context.settings.train.optimizer]
        state = optimizer.state_bytes(count, sum(shape_of(matrix).numel() for matrix in matrices))
        self.checkpoint_bytes = state + count * masters + weights + objective.state_bytes
        """About the size of one checkpoint."""

    def require_space(self, needed: int, purpose: str) -> None:
        """Raise on rank 0 unless `needed` bytes are free for `purpose`, which the message names."""
        free = shutil.disk_usage(self.run.path).free
        if self.is_first_rank and free < needed:
            sizes = f"needs {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB is free"
            message = f"not enough disk space: {purpose} {sizes}"
            raise WorkbenchError(message, where=self.run.path, fix=DISK_ADVICE)

    def save(self, step: int, updates: int, eval_loss: float | None) -> None:
        """Write the checkpoint of `step` under a temporary name, rename it, and delete those no longer kept.

        `updates` is the number of steps so far that were not skipped. `eval_loss` is the step's, if it has
        been evaluated already.
        """
        self.require_space(self.checkpoint_bytes, f"the checkpoint of step {step}")
        target = self.run.checkpoint(step)
        folder = self.run.checkpoint_folder / ".saving.tmp" / target.name
        self.engine.save(folder.parent, folder.name)
        self.objective.save_state(folder)
        # Every rank syncs, since each host caches what it wrote.
        sync(*folder.iterdir())
        dist.barrier()
        if self.is_first_rank:
            files = {path.name: path.stat().st_size for path in sorted(folder.iterdir())}
            Manifest(step, self.plan.world_size, updates, eval_loss, files).write(folder)
            sync(folder)
            folder.rename(target)
            sync(target.parent)
            remove(folder.parent)
            point_latest_at(target)
        self.prune()
        dist.barrier()

    def note_evaluation(self, step: int, loss: float) -> None:
        """Store the evaluation loss in the checkpoint of `step`, if there is one."""
        folder = self.run.checkpoint(step)
        if self.is_first_rank and folder.is_dir():
            replace(Manifest.read(folder), eval_loss=loss).write(folder)

    def prune(self) -> None:
        """Delete the checkpoints and weights that are no longer kept."""
        if self.is_first_rank:
            prune(self.run, self.keep)

    def load(self, step: int) -> Manifest:
        """Restore the checkpoint of `step`. One from another number of ranks is converted first."""
        folder = self.run.checkpoint(step)
        manifest = Manifest.read(folder)
        self.objective.load_state(folder)
        if manifest.world_size == self.plan.world_size or self.plan.zero_stage == 0:
            self.engine.load(folder, universal=False)
            return manifest
        print(f"converting the checkpoint from {manifest.world_size} to {self.plan.world_size} ranks")
        self.require_space(2 * self.checkpoint_bytes, "converting the checkpoint")
        universal = self.run.checkpoint_folder / ".universal.tmp" / folder.name
        if self.is_first_rank:
            with chdir(folder.parent):  # the converter globs these paths
                _convert_to_universal(Path(folder.name), universal.relative_to(folder.parent))
        dist.barrier()
        self.engine.load(universal, universal=True)
        dist.barrier()
        if self.is_first_rank:
            remove(universal.parent)
        return manifest


def _convert_to_universal(source: Path, target: Path) -> None:
    """Run DeepSpeed's converter, whose output loads on any number of ranks."""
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
