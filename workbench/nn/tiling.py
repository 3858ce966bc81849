"""Applies each MLP to a tile of tokens at a time, so that its wide activations never exist for all of them.

An MLP treats every token alone. The forward pass keeps only its input, and the backward pass computes each
tile again, takes its gradients and lets it go (Bekman et al. 2025, arXiv:2506.13996).

DeepSpeed's `TiledMLP` calls `backward` for each tile. That sums the tiles' gradients in 16 bits, and writes
to `.grad` even under `torch.autograd.grad`. To autograd and ZeRO, the MLP here is one ordinary operation.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import get_device_states, set_device_states
from transformers.modeling_layers import GradientCheckpointingLayer

from workbench.memory.long_context import tile_tokens
from workbench.nn.fusing import own_forward, replace_forward

_Forward = Callable[[torch.Tensor], torch.Tensor]


def _tiles(states: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Split [sequences, positions, width] into tiles of [1, tokens, width]."""
    rows = states.flatten(0, -2)[None]
    return rows.split(tile_tokens(rows.shape[1]), 1)


class _TiledBackward(torch.autograd.Function):
    """Gives an MLP's output its gradient. The output is returned empty, for the caller to fill.

    Gradient checkpointing runs a layer again only until its last tensor has been saved. Since the input is
    saved before the output is filled, that run stops short of an MLP that ends the layer.
    """

    @staticmethod
    def forward(ctx: Any, mlp: _Forward, hidden: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        ctx.mlp, ctx.weights = mlp, weights
        ctx.random_state = torch.get_rng_state(), *get_device_states(hidden)
        ctx.save_for_backward(hidden)
        return hidden.new_empty(hidden.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (hidden,) = ctx.saved_tensors
        of_hidden = hidden.new_empty(hidden.shape)
        sums: dict[torch.Tensor, torch.Tensor] = {}
        on_host, gpus, on_gpus = ctx.random_state
        with torch.random.fork_rng(gpus):  # dropout has to drop what it did in the forward pass
            torch.set_rng_state(on_host)
            set_device_states(gpus, on_gpus, device_type="cuda")
            for tile, given, wanted in zip(*map(_tiles, (hidden, of_output, of_hidden)), strict=True):
                wanted.copy_(_backward_of_tile(ctx.mlp, tile, given, ctx.weights, sums))
        of_weights = [sums.pop(weight).to(weight.dtype) if weight in sums else None for weight in ctx.weights]
        return None, of_hidden, *of_weights


def _backward_of_tile(
    mlp: _Forward,
    tile: torch.Tensor,
    of_output: torch.Tensor,
    weights: tuple[torch.Tensor, ...],
    sums: dict[torch.Tensor, torch.Tensor],
) -> torch.Tensor:
    """Return the tile's gradient, and add those of the weights to `sums`, in at least fp32."""
    tile = tile.detach().requires_grad_()
    with torch.enable_grad():
        output = mlp(tile)
    of_tile, *of_weights = torch.autograd.grad(output, [tile, *weights], of_output, allow_unused=True)
    for weight, gradient in zip(weights, of_weights, strict=True):
        if gradient is None:
            continue
        if weight in sums:
            sums[weight] += gradient
        else:
            sums[weight] = gradient.to(torch.promote_types(gradient.dtype, torch.float32), copy=True)
    return of_tile


def _in_tiles(module: torch.nn.Module, mlp: _Forward, hidden: torch.Tensor) -> torch.Tensor:
    if hidden.shape[-2] == 1:  # a step of sampling
        return mlp(hidden)
    trained = [weight for weight in module.parameters() if weight.requires_grad]
    output = _TiledBackward.apply(mlp, hidden, *trained)
    with torch.no_grad():
        for tile, wanted in zip(_tiles(hidden.detach()), _tiles(output.detach()), strict=True):
            wanted.copy_(mlp(tile))
    return output


def _is_dense_mlp(module: torch.nn.Module) -> bool:
    """Experts are left out, since their router's loss needs the gradient of a pass over all the tokens."""
    classes = [type(part).__name__ for part in module.modules()]
    is_routed = any(word in name for name in classes for word in ("Router", "Expert"))
    if not classes[0].endswith("MLP") or is_routed:
        return False
    return len(inspect.signature(own_forward(module)).parameters) == 1


def tile_mlps(network: torch.nn.Module) -> list[torch.nn.Module]:
    """Tile the dense MLP of every layer, and return those modules. A tiled MLP is not compiled."""
    layers = [module for module in network.modules() if isinstance(module, GradientCheckpointingLayer)]
    mlps = [part for layer in layers for part in layer.children() if _is_dense_mlp(part)]
    for module in mlps:
        replace_forward(module, partial(_in_tiles, module, own_forward(module)))
    return mlps
