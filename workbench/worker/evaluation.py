"""Evaluates the objective on the held-out examples during training."""

from collections.abc import Callable
from typing import Any

import torch

from workbench.worker.metrics import Metrics, Totals, means
from workbench.worker.objectives.base import Objective


@torch.no_grad()
def evaluate(objective: Objective, is_cancelled: Callable[[], bool]) -> dict[str, Any] | None:
    """Return `eval_loss` and the objective's other metrics, or None if `is_cancelled` said so on the way.

    Each is a mean over the tokens or pairs of all data sources, and never a mean of batches' means. With
    several sources, `eval_loss_by_source` is added.
    """
    batch_size = objective.context.settings.train.batch_size
    overall: Totals = {}
    loss_by_source = {}
    objective.module.eval()
    try:
        for source, held_out in objective.context.dataset.eval.items():
            metrics = Metrics(objective.engine.device)
            for start in range(0, len(held_out), batch_size):
                if is_cancelled():
                    return None
                objective.evaluate(held_out[start : start + batch_size], metrics)
            totals, _ = metrics.reduce()
            loss_by_source[source] = means(totals)["loss"]
            for name, (total, count) in totals.items():
                total_so_far, count_so_far = overall.get(name, (0.0, 0.0))
                overall[name] = (total_so_far + total, count_so_far + count)
    finally:
        objective.module.train()
    result: dict[str, Any] = {f"eval_{name}": value for name, value in means(overall).items()}
    if len(loss_by_source) > 1:
        result["eval_loss_by_source"] = loss_by_source
    return result
