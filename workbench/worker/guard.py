"""Ends a run that has stopped learning because its steps are not finite."""

import math
import shlex
from dataclasses import dataclass

from workbench.dtypes import DTYPES
from workbench.errors import WorkbenchError
from workbench.worker.engine import Update


@dataclass
class SkipGuard:
    dtype: str
    limit: int
    run: str
    applied: int = 0
    in_a_row: int = 0
    failures: int = 0

    def observe(self, update: Update, step: int, searching_for_scale: bool) -> None:
        if update.applied:
            self.applied += 1
            self.in_a_row = self.failures = 0
            return
        self.in_a_row += 1
        # Overflowing until the loss scale has come down is how fp16 finds that scale, and no failure.
        self.failures += not (searching_for_scale and math.isfinite(update.loss))
        if self.failures >= self.limit:
            what = "gradient" if math.isfinite(update.loss) else "loss"
            raise self._error(
                f"{self.in_a_row} steps in a row were skipped, up to step {step}: the {what} is not finite"
            )

    def require_progress(self) -> None:
        if not self.applied:
            raise self._error(f"all {self.in_a_row} steps were skipped as not finite, so nothing was learnt")

    def _error(self, message: str) -> WorkbenchError:
        dtype = DTYPES[self.dtype]
        usual = "Often train.lr is too high"
        if dtype.loss_scaling:
            usual = f"{dtype.name} ends at {dtype.largest:,.0f}, so bf16 or fp32 may do"
        command = f"wb doctor {shlex.quote(f'run:{self.run}')}"
        return WorkbenchError(message, fix=f"`{command}` replays the step and names the cause. {usual}.")
