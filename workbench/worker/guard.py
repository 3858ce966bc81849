"""Ends a run whose steps keep being skipped as not finite, and keeps the last of them for `wb doctor`."""

import math
import shlex
from dataclasses import dataclass

import torch.distributed as dist
from safetensors import SafetensorError

from workbench.dtypes import DTYPES
from workbench.errors import WorkbenchError
from workbench.files import atomic, remove
from workbench.nn.failed_step import FailedStep
from workbench.worker.engine import Update
from workbench.worker.objectives.base import Objective


@dataclass
class SkipGuard:
    """Counts skipped steps, and raises when the run has stopped learning."""

    dtype: str
    max_failures: int
    run_name: str
    applied: int = 0
    """How many steps have changed the weights, in all attempts."""
    skipped_in_a_row: int = 0
    failures: int = 0
    """How many of the steps skipped in a row were not part of fp16's search for a loss scale."""

    def observe(self, update: Update, step: int, searching_for_scale: bool) -> None:
        """Count a step. `searching_for_scale` says whether fp16's loss scale could still go down."""
        if update.applied:
            self.applied += 1
            self.skipped_in_a_row = self.failures = 0
            return
        self.skipped_in_a_row += 1
        # fp16 finds its loss scale by lowering it until the gradient no longer overflows.
        if not (searching_for_scale and math.isfinite(update.loss)):
            self.failures += 1
        if self.failures >= self.max_failures:
            what = "gradient" if math.isfinite(update.loss) else "loss"
            raise self._error(
                f"{self.skipped_in_a_row} steps in a row were skipped, up to step {step}: "
                f"the {what} is not finite"
            )

    def require_progress(self) -> None:
        """Raise if no step at all was applied, so that an untrained model is not saved as a result."""
        if not self.applied:
            raise self._error(
                f"all {self.skipped_in_a_row} steps were skipped as not finite, so nothing was learnt"
            )

    def _error(self, message: str) -> WorkbenchError:
        dtype = DTYPES[self.dtype]
        likely_cause = "Often train.lr is too high"
        if dtype.loss_scaling:
            likely_cause = f"{dtype.name} ends at {dtype.largest:,.0f}, so bf16 or fp32 may do"
        command = f"wb doctor {shlex.quote(f'run:{self.run_name}')}"
        return WorkbenchError(
            message, fix=f"`{command}` replays the step and names the cause. {likely_cause}."
        )


def keep_for_replay(objective: Objective, failed: FailedStep) -> None:
    """Write the step and the policy to the run's replay folder. Call it on every rank.

    A skipped step changes no weight, so the weights are still those that the step ran with.
    """
    run = objective.context.run
    weights = objective.weights()
    if dist.get_rank() == 0:
        remove(run.replay)
        try:
            with atomic(run.replay) as folder:
                folder.mkdir()
                objective.policy.save(folder / "model", weights)
                failed.write(folder, objective.context.settings.objective, run.attempts()[-1].number)
        except (OSError, SafetensorError) as error:  # a full disk must not hide why the run failed
            print(f"step {failed.step} could not be kept for `wb doctor`: {error}")
    dist.barrier()
