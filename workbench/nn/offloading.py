"""Holds in host memory the layers' inputs that gradient checkpointing keeps. No value changes.

torch's `save_on_cpu` pins one buffer for each tensor. Pinned buffers are rounded up to a power of two and
never given back, so examples of varying length would take up to four times the memory that they need. Here a
tensor is cut into blocks of one size, which torch's cache of pinned memory hands out again and again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import saved_tensors_hooks
from transformers.modeling_layers import GradientCheckpointingLayer

from workbench.memory.long_context import OFFLOAD_BLOCK_BYTES


class _OnHost(NamedTuple):
    blocks: list[torch.Tensor]
    shape: torch.Size
    device: torch.device


def _to_host(tensor: torch.Tensor) -> torch.Tensor | _OnHost:
    if not tensor.requires_grad:  # masks and positions, which all the layers share
        return tensor
    size = OFFLOAD_BLOCK_BYTES // tensor.element_size()
    blocks = []
    for part in tensor.detach().flatten().split(size):
        block = torch.empty(size, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        # The copies there and back are queued on the stream that computes, so the host need not wait.
        blocks.append(block[: len(part)].copy_(part, non_blocking=True))
    return _OnHost(blocks, tensor.shape, tensor.device)


def _from_host(saved: torch.Tensor | _OnHost) -> torch.Tensor:
    if isinstance(saved, torch.Tensor):
        return saved
    tensor = torch.empty(saved.shape, dtype=saved.blocks[0].dtype, device=saved.device)
    for part, block in zip(tensor.flatten().split(len(saved.blocks[0])), saved.blocks, strict=True):
        part.copy_(block, non_blocking=True)
    return tensor


def _offloading(checkpoint: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    with saved_tensors_hooks(_to_host, _from_host):
        return checkpoint(*inputs, **options)


def offload_layer_inputs(network: torch.nn.Module) -> None:
    """Make each layer keep its input in host memory. Call it after gradient checkpointing is enabled."""
    layers: list[Any] = [part for part in network.modules() if isinstance(part, GradientCheckpointingLayer)]
    for layer in layers:
        if layer.gradient_checkpointing:
            layer._gradient_checkpointing_func = partial(_offloading, layer._gradient_checkpointing_func)
