"""The objective's metrics on held-out examples: means over tokens or pairs, never over batches."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from workbench.worker.metrics import Metrics, means
from workbench.worker.objectives.base import Objective


@torch.no_grad()
def evaluate(objective: Objective, is_cancelled: Callable[[], bool]) -> dict[str, Any] | None:
    """`eval_loss` and the rest over all sources; or None if it was cancelled."""
    sources, size = objective.context.dataset.eval, objective.context.settings.train.batch_size
    overall: dict[str, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))
    losses = {}
    objective.module.eval()
    try:
        for source, held_out in sources.items():
            tally = Metrics(objective.engine.device)
            for start in range(0, len(held_out), size):
                if is_cancelled():
                    return None
                objective.evaluate(held_out[start : start + size], tally)
            totals, _ = tally.reduce()
            losses[source] = means(totals)["loss"]
            for name, (total, count) in totals.items():
                overall[name] = overall[name][0] + total, overall[name][1] + count
    finally:
        objective.module.train()
    metrics: dict[str, Any] = {f"eval_{name}": value for name, value in means(overall).items()}
    return metrics | ({"eval_loss_by_source": losses} if len(losses) > 1 else {})
