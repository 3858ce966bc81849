"""Next-token prediction: the objective of both sft and pretrain, which differ only in their labels."""

from collections.abc import Sequence

import torch

from workbench.data.dataset import Example
from workbench.nn.batches import count_labels
from workbench.worker.metrics import Metrics
from workbench.worker.objectives.base import Offline


class NextToken(Offline):
    def weight(self, examples: Sequence[Example]) -> int:
        return count_labels(examples)

    def loss_sum(self, examples: Sequence[Example], chosen: list[int], tally: Metrics) -> torch.Tensor:
        batch = self.model.collate(examples, chosen)
        predictions = self.model.predict(batch)
        tally.add_rows(chosen, -batch.sums(predictions.log_probs.detach()), batch.counts)
        loss, count = -predictions.log_probs.sum(), len(batch.targets)
        if predictions.router_loss is None or not self.module.training:
            return loss
        tally.add("router_loss", predictions.router_loss * count, count)
        return loss + predictions.router_loss * count
