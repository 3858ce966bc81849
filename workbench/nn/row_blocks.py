"""Reads a chunk of logits a few rows at a time, so that a CPU holds no fp32 tensor of the chunk's size.

Autograd would hold three: the log-probabilities, their gradient, and that of the logits. Here only the logits
and their gradient exist whole, in the model's dtype, and a block's softmax stays in the processor's cache.
Each row is computed alone in either case, so the bits are the same.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable

BLOCK_LOGITS = 1 << 20

Read = Callable[[torch.Tensor, torch.Tensor], list[torch.Tensor]]


def _blocks(logits: torch.Tensor, *by_row: torch.Tensor) -> Any:
    size = max(BLOCK_LOGITS // logits.shape[1], 1)
    return zip(*(tensor.split(size) for tensor in (logits, *by_row)), strict=True)


class _InBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, read: Read, read_again: Read, logits: torch.Tensor, beside: torch.Tensor) -> Any:
        ctx.read_again = read_again
        ctx.save_for_backward(logits, beside)
        results = [read(*block) for block in _blocks(logits, beside)]
        values, *others = (torch.cat(column) for column in zip(*results, strict=True))
        ctx.mark_non_differentiable(*others)
        return values, *others

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_values: torch.Tensor, *_: Any) -> Any:
        logits, beside = ctx.saved_tensors
        of_logits = logits.new_empty(logits.shape)
        for block, own_beside, given, wanted in _blocks(logits.detach(), beside, of_values, of_logits):
            with torch.enable_grad():
                values = ctx.read_again(block.requires_grad_(), own_beside)[0]
            wanted.copy_(torch.autograd.grad(values, block, given)[0])
        return None, None, of_logits, None


def read_in_blocks(
    read: Read, read_again: Read, logits: torch.Tensor, beside: torch.Tensor
) -> list[torch.Tensor]:
    """Return `read(logits, beside)`, of which only the first result may have a gradient.

    The backward pass calls `read_again`, which need give no more than that first result.
    A GPU takes all rows at once, since it would wait for the host to launch so many small kernels.
    """
    if logits.is_cuda or logits.numel() <= BLOCK_LOGITS:
        return read(logits, beside)
    return list(_InBlocks.apply(read, read_again, logits, beside))
