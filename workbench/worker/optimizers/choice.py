"""Turns `train.optimizer` into the `optimizer` argument of `deepspeed.initialize`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from workbench.worker.optimizers.base import Group, MatrixOptimizer
from workbench.worker.optimizers.muon import Muon


def client_optimizer(
    name: str, model: torch.nn.Module, config: dict[str, Any]
) -> Callable[[list[Group]], MatrixOptimizer] | None:
    """Return what makes the optimizer from its groups, or None if DeepSpeed makes it from its `config`."""
    if name == "adamw":
        return None
    written = config["optimizer"]["params"]
    adamw = {key: written[key] for key in ("lr", "betas", "eps", "weight_decay", "fused")}
    if name == "muon":
        return partial(Muon, model=model, **adamw)
    from workbench.worker.optimizers.eight_bit import AdamW8bit  # bitsandbytes is an extra

    return partial(AdamW8bit, model=model, **adamw)
