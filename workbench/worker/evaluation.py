"""The loss on held-out examples: a mean over tokens, never over batches."""

from collections.abc import Callable, Mapping, Sequence

import torch

from workbench.data.dataset import Example
from workbench.worker import objective
from workbench.worker.batches import Batch
from workbench.worker.engine import Engine


@torch.no_grad()
def evaluate(
    engine: Engine,
    sources: Mapping[str, Sequence[Example]],
    batches_of: Callable[[Sequence[Example]], list[Batch]],
    batch_size: int,
    is_cancelled: Callable[[], bool],
) -> tuple[float, dict[str, float]] | None:
    """Over all sources, and for each; or None if it was cancelled."""
    engine.module.eval()
    sums, weights = {}, dict.fromkeys(sources, 0)
    for source, held_out in sources.items():
        own = torch.zeros((), dtype=torch.float64, device=engine.device)
        for start in range(0, len(held_out), batch_size):
            if is_cancelled():
                engine.module.train()
                return None
            examples = held_out[start : start + batch_size]
            weights[source] += objective.weight(examples)
            for batch in batches_of(examples):
                own += objective.loss_sum(engine, batch)
        sums[source] = engine.sum_over_ranks(own)
    engine.module.train()
    return sum(sums.values()) / sum(weights.values()), {name: sums[name] / weights[name] for name in sources}
