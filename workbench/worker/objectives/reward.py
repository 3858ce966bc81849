"""A reward model: the chosen answer must score above the rejected one."""

from collections.abc import Sequence

import torch

from workbench.data.dataset import Example
from workbench.nn import losses
from workbench.worker.metrics import Metrics
from workbench.worker.objectives.base import Offline


def preference_loss(
    rewards: torch.Tensor, pairs: list[int], tally: Metrics, smoothing: float = 0.0
) -> torch.Tensor:
    """`rewards` alternate between the chosen and the rejected side."""
    margins = rewards[0::2] - rewards[1::2]
    terms = losses.preference(margins, smoothing)
    tally.add("accuracy", margins > 0)
    tally.add("margin", margins)
    tally.add_rows(pairs, terms, [1] * len(pairs))
    return terms.sum().float()


class RewardTraining(Offline):
    head = "score"

    def loss_sum(self, examples: Sequence[Example], chosen: list[int], tally: Metrics) -> torch.Tensor:
        return preference_loss(self.model.scores(self.model.collate(examples, chosen))[:, 0], chosen, tally)
