"""What a step or an evaluation reports. Sums stay on the device, and the ranks share them once."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist


class Metrics:
    """Every rank must add the same names."""

    def __init__(self, device: torch.device, rows: int = 0) -> None:
        self.tokens = 0
        """The real input tokens on all ranks."""
        self.row_rewards: list[float] = []
        self.samples: list[dict[str, Any]] = []
        self._sums: dict[str, torch.Tensor] = {}
        self._counts: dict[str, float] = {}
        self._row_losses = torch.zeros(rows, dtype=torch.float64, device=device)
        self._row_counts = [0.0] * rows

    def add(self, name: str, terms: Any, count: float | None = None) -> None:
        """This rank's terms of a mean. `count` is how many there are, if they come already summed."""
        terms = torch.as_tensor(terms).detach().to(self._row_losses, non_blocking=True)
        self._sums[name] = terms.sum() + self._sums.get(name, 0)
        self._counts[name] = self._counts.get(name, 0) + (terms.numel() if count is None else count)

    def add_rows(self, rows: Sequence[int], losses: torch.Tensor, counts: Sequence[int]) -> None:
        """The loss that falls on each of these examples of the step, as a sum of `counts` terms."""
        if self._row_counts:
            places = torch.tensor(rows, dtype=torch.long).to(losses.device, non_blocking=True)
            self._row_losses.index_add_(0, places, losses.detach().double())
            for row, count in zip(rows, counts, strict=True):
                self._row_counts[row] += count

    def reduce(self) -> tuple[dict[str, tuple[float, float]], list[float]]:
        """Each name's sum and count, and each row's mean loss. Called on every rank."""
        names = sorted(self._sums)
        sums = torch.cat([*(self._sums[name][None] for name in names), self._row_losses])
        both = torch.stack(
            [sums, sums.new_tensor([*(self._counts[name] for name in names), *self._row_counts])]
        )
        dist.all_reduce(both)
        totals = {name: (total, count) for name, (total, count) in zip(names, both.T.tolist(), strict=False)}
        return totals, (both[0] / both[1])[len(names) :].tolist()


def means(totals: dict[str, tuple[float, float]]) -> dict[str, float]:
    return {name: total / count for name, (total, count) in totals.items() if count}
