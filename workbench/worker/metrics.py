"""Collects what a step or an evaluation reports.

Every metric is a mean, kept as a float64 sum and a count. The sums stay on the device until the end, when
one collective adds them up over the ranks.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from workbench.data.dataset import Example

Totals = dict[str, tuple[float, float]]
"""By a metric's name: the sum of its terms, and how many there are."""


class Metrics:
    """The metrics of one step or evaluation. Every rank must add the same names."""

    def __init__(self, device: torch.device, rows: int = 0) -> None:
        """`rows` is the number of examples in the step, if each one's own loss is to be recorded."""
        self.tokens = 0
        """The input tokens on all ranks, without padding."""
        self.row_rewards: list[float] = []
        """For an objective that samples: the mean reward of each prompt."""
        self.samples: list[dict[str, Any]] = []
        """For an objective that samples: a few completions to show."""
        self.rollouts: list[tuple[Example, float]] = []
        """In an evaluation of such an objective: each prompt with its completion, and the reward."""
        self.answers: list[dict[str, Any]] = []
        """If the policy has tools: each of `rollouts` as a sample, whose `answer` is its last turn alone."""
        self.first_row = 0
        """Where the indices of `add_rows` begin. An evaluation moves it on from batch to batch."""
        self._sums: dict[str, torch.Tensor] = {}
        self._counts: dict[str, float] = {}
        self._row_losses = torch.zeros(rows, dtype=torch.float64, device=device)
        self._row_counts = [0.0] * rows

    def add(self, name: str, terms: Any, count: float | None = None) -> None:
        """Add this rank's terms to a mean. If they come already summed, `count` says how many there were."""
        terms = torch.as_tensor(terms).detach().to(self._row_losses, non_blocking=True)
        if count is None:
            count = terms.numel()
        self._sums[name] = terms.sum() + self._sums.get(name, 0)
        self._counts[name] = self._counts.get(name, 0) + count

    def add_rows(self, rows: Sequence[int], losses: torch.Tensor, counts: Sequence[int]) -> None:
        """Add to the losses of the step's examples at the indices `rows`. Each is a sum of `counts` terms."""
        if not self._row_counts:
            return
        rows = [self.first_row + row for row in rows]
        indices = torch.tensor(rows, dtype=torch.long).to(losses.device, non_blocking=True)
        self._row_losses.index_add_(0, indices, losses.detach().double())
        for row, count in zip(rows, counts, strict=True):
            self._row_counts[row] += count

    def reduce(self) -> tuple[Totals, list[float]]:
        """Return the totals over all ranks, and each example's mean loss. Call it on every rank."""
        names = sorted(self._sums)
        # One tensor with a row of sums and a row of counts. The metrics come first, and then the examples.
        sums = torch.cat([*(self._sums[name][None] for name in names), self._row_losses])
        counts = sums.new_tensor([*(self._counts[name] for name in names), *self._row_counts])
        table = torch.stack([sums, counts])
        dist.all_reduce(table)
        of_metrics, of_rows = table.cpu().tensor_split([len(names)], dim=1)
        totals = {
            name: (total, count) for name, (total, count) in zip(names, of_metrics.T.tolist(), strict=True)
        }
        return totals, (of_rows[0] / of_rows[1]).tolist()


def means(totals: Totals) -> dict[str, float]:
    """Divide each sum by its count, leaving out the metrics that had no terms."""
    return {name: total / count for name, (total, count) in totals.items() if count}
