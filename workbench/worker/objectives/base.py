"""What the training loop asks of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from pkgutil import resolve_name

import torch
import torch.distributed as dist

from workbench.data.dataset import Example
from workbench.errors import WorkbenchError
from workbench.nn.tool_use import ToolUse
from workbench.runs.self_check import POLICY
from workbench.worker.context import Context
from workbench.worker.engine import Engine, UpdateBatch
from workbench.worker.metrics import Metrics
from workbench.worker.model import Model


class RewardError(WorkbenchError):
    """A reward function, or a scorer of `eval.metrics`, failed.

    It is raised on all ranks at once and before any weight changes, so the loop can still save a checkpoint.
    """


class Objective(ABC):
    """Holds a run's models and makes its updates. Every method is called on all ranks."""

    state_bytes = 0
    """About how many bytes `save_state` writes, for the check of free disk space."""
    tools: ToolUse | None = None
    """The functions that the policy may call while it completes a prompt."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.policy = Model(context, context.job.model, context.settings.spec.head)
        """The model that the run trains and saves."""
        self.engine = self._make_engine()
        self.engine.has_room_for_sums = context.plan.reduce_once
        self.engine.remakes_activations = context.plan.remakes_activations(context.settings.train)
        self.policy.engine = self.engine
        self.module = self.engine.module
        """All that the engine trains: the policy, and a critic if there is one."""
        self.models = {POLICY: self.policy}
        """Every model that is loaded, by the name of its role."""

    def _make_engine(self) -> Engine:
        optimizer = self.context.settings.train.optimizer
        return Engine(self.policy.module, self.context.deepspeed, optimizer=optimizer)

    @abstractmethod
    def updates(self, step: int, examples: Sequence[Example], metrics: Metrics) -> Iterator[UpdateBatch]:
        """Yield the step's optimizer updates. The loop carries out each before it asks for the next.

        `examples` are those of all ranks. Whatever is added to `metrics` is recorded with the step.
        """

    @abstractmethod
    def evaluate(self, examples: Sequence[Example], metrics: Metrics) -> None:
        """Add the `loss` of these held-out examples to `metrics`, also by row, with any other metric."""

    def save_state(self, folder: Path) -> None:
        """Add to a checkpoint what the engine does not hold."""
        if self.policy.has_adapter and dist.get_rank() == 0:
            self.policy.module.active_peft_config.save_pretrained(str(folder))

    def load_state(self, folder: Path) -> None:  # noqa: B027 (most objectives have nothing to restore)
        """Restore what `save_state` wrote. The adapter's config is only for exports, and is not read back."""

    def weights(self) -> dict[str, torch.Tensor]:
        """Gather the policy's unsharded weights. Only rank 0 is sure to get them."""
        return self.engine.unsharded_weights() or {}

    def save_result(self) -> None:
        """Write the trained policy to the run's model/ folder, unless an earlier attempt did."""
        weights = self.weights()
        if dist.get_rank() == 0 and not self.context.run.model.exists():
            self.policy.save(self.context.run.model, weights)
        dist.barrier()

    def close(self) -> None:
        """Release every engine."""
        for engine in {model.engine for model in self.models.values()}:
            engine.close()
        if self.tools:
            self.tools.close()


def objective_for(context: Context) -> Objective:
    """Make the trainer that the table of objectives names for this run. That loads the run's models."""
    return resolve_name(context.settings.spec.trainer)(context)
