"""What the loop asks of an objective. Every method is called on all ranks."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from workbench.data.dataset import Example
from workbench.errors import WorkbenchError
from workbench.nn.batches import count_tokens
from workbench.nn.loading import Head
from workbench.worker.context import Context
from workbench.worker.engine import Engine, UpdateBatch
from workbench.worker.metrics import Metrics
from workbench.worker.model import Model


class RewardError(WorkbenchError):
    """Raised on all ranks at once, while the weights are as the last step left them."""


class Objective:
    head: Head = "lm"
    state_bytes = 0
    """About how much `save_state` writes."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.model = Model(context, context.job.model, self.head)
        """The one that the run is for."""
        self.engine = self.model.engine = self._make_engine()
        self.module = self.engine.module
        self.frozen: list[Model] = []

    def _make_engine(self) -> Engine:
        return Engine(self.model.module, self.context.deepspeed)

    def updates(self, step: int, examples: Sequence[Example], tally: Metrics) -> Iterator[UpdateBatch]:
        """The step's optimizer updates. Each is carried out before the next is asked for."""
        raise NotImplementedError

    def evaluate(self, examples: Sequence[Example], tally: Metrics) -> None:
        """Adds `loss`, and whatever else it measures."""
        raise NotImplementedError

    def save_state(self, folder: Path) -> None:
        """Adds to a checkpoint what the engine does not hold."""
        if self.model.has_adapter and dist.get_rank() == 0:
            self.model.module.active_peft_config.save_pretrained(str(folder))

    def load_state(self, folder: Path) -> None:
        """Takes it back."""

    def weights(self) -> dict[str, torch.Tensor]:
        """Those of `model`: whole on rank 0."""
        return self.engine.whole_weights() or {}

    def save_result(self) -> None:
        weights = self.weights()
        if dist.get_rank() == 0 and not self.context.run.model.exists():
            self.model.save(self.context.run.model, weights)
        dist.barrier()

    def close(self) -> None:
        for engine in {self.engine, *(model.engine for model in self.frozen)}:
            engine.close()


class Offline(Objective):
    """One update a step, on the examples as they are."""

    def weight(self, examples: Sequence[Example]) -> int:
        """How many terms the examples add to the loss."""
        return len(examples)

    def loss_sum(self, examples: Sequence[Example], chosen: list[int], tally: Metrics) -> torch.Tensor:
        """Of one pass. A sum, since a mean of means depends on how a step is split."""
        raise NotImplementedError

    def updates(self, step: int, examples: Sequence[Example], tally: Metrics) -> Iterator[UpdateBatch]:
        tally.tokens = count_tokens(examples)
        passes = [
            partial(self.loss_sum, examples, chosen, tally)
            for chosen in self.model.split_micro_batches(examples)
        ]
        yield UpdateBatch(passes, self.weight(examples))

    def evaluate(self, examples: Sequence[Example], tally: Metrics) -> None:
        for chosen in self.model.split_micro_batches(examples):
            weight = self.weight([examples[index] for index in chosen])
            tally.add("loss", self.loss_sum(examples, chosen, tally), weight)
