"""Keeps no activation for the backward pass that one element-wise operation can make again from kept ones.

A gated MLP keeps the gate, its activation, the up projection and their product. The second and the last
follow from the other two, and an RMSNorm's output follows from its input. Without them, a Llama layer keeps
little more than half as much. The same operations on the same tensors give the same bits.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn import functional

_Recipe = Callable[[], torch.Tensor]


def _recipe_from(node: Any) -> _Recipe | None:
    """Return how to make a node's output from the inputs that it keeps for its own backward pass.

    That comes after the backward pass of all that uses the output, so the inputs are still there.
    """
    if node.name() == "SiluBackward0":
        return lambda: functional.silu(node._saved_self)
    # A product keeps each factor only for the gradient of the other.
    if node.name() == "MulBackward0" and all(source is not None for source, _ in node.next_functions):
        return lambda: node._saved_self * node._saved_other
    return None


def _pack(tensor: torch.Tensor) -> _Recipe:
    whole = tensor if tensor._base is None else tensor._base  # a linear layer keeps a view of its input
    is_plain = whole.grad_fn is not None and whole.is_contiguous() and not whole._version
    recipe = _recipe_from(whole.grad_fn) if is_plain and whole.dtype == tensor.dtype else None
    if recipe is None:
        kept = tensor.detach()  # a node that held its own output would never be freed
        return lambda: kept
    layout = tensor.shape, tensor.stride(), tensor.storage_offset()
    return lambda: recipe().contiguous().as_strided(*layout)


def remade_in_backward() -> AbstractContextManager[Any]:
    """Return a context for a forward pass whose cheap activations the backward pass is to make again.

    It reads a kept tensor more than once, and away from its own layer. Neither gradient checkpointing nor
    ZeRO-3 allows that.
    """
    return torch.autograd.graph.saved_tensors_hooks(_pack, lambda recipe: recipe())
