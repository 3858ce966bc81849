"""Keeps ZeRO-3 from gathering frozen weights a third time under gradient checkpointing.

DeepSpeed holds the frozen weights of a layer that is computed again until the backward pass leaves the module
that asked for it. That is the layer's last projection, so all the others would be gathered once more, and
never ahead of time. Here they are held until the backward pass leaves their layer.
"""

import weakref
from typing import Any

import torch
from deepspeed.runtime.zero import partitioned_param_coordinator
from transformers.modeling_layers import GradientCheckpointingLayer

_hold_until_end_of = partitioned_param_coordinator.update_recompute_parameters


def _hold(asking: torch.nn.Module, weight: Any) -> None:
    layer = getattr(weight, "recomputed_layer", None)
    _hold_until_end_of(layer() if layer else asking, weight)


def hold_recomputed_weights(module: torch.nn.Module) -> None:
    """Tell each sharded weight of a checkpointed layer which layer that is."""
    partitioned_param_coordinator.update_recompute_parameters = _hold
    for layer in module.modules():
        if isinstance(layer, GradientCheckpointingLayer) and hasattr(layer, "ds_recompute_parameters"):
            weights: list[Any] = list(layer.parameters())
            for weight in weights:
                weight.recomputed_layer = weakref.ref(layer)
