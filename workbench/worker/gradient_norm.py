"""Makes ZeRO's stages 1 and 2 read the gradient once for its norm, and copy none of it.

They would copy each gradient to float64, which for the embeddings of a large vocabulary sets the peak memory
of a step. Before that they would search each for values that are not finite, which the norm shows anyway.
"""

from collections.abc import Sequence
from typing import Any

import torch

from workbench.worker.optimizers.base import MatrixOptimizer

MAX_PIECE = 1 << 22
"""The most numbers that are copied to float64 at once."""


def take_norm_in_pieces(optimizer: Any) -> None:
    """Make DeepSpeed's optimizer see each large gradient as several views of it when it takes the norm."""
    norm_of = getattr(optimizer, "get_grad_norm_direct", None)
    if norm_of is None:  # ZeRO-0
        return

    def in_pieces(
        gradients: Sequence[torch.Tensor], weights: Sequence[Any], *rest: Any, **options: Any
    ) -> Any:
        real = [gradient for gradient in gradients if not getattr(gradient, "_zero_padding", False)]
        pieces: list[torch.Tensor] = []
        owners: list[Any] = []
        for gradient, weight in zip(real, weights, strict=False):
            own = gradient.flatten().split(MAX_PIECE) if gradient.numel() > MAX_PIECE else [gradient]
            pieces += own
            owners += [weight] * len(own)
        return norm_of(pieces, owners, *rest, **options)

    optimizer.get_grad_norm_direct = in_pieces


def find_overflow_by_norm(optimizer: Any) -> None:
    """Leave out DeepSpeed's search for an overflow, where it also skips a step whose norm is not finite."""
    is_stage_1_or_2 = hasattr(optimizer, "bit16_groups")
    if not is_stage_1_or_2 or optimizer.cpu_offload or not optimizer.compute_grad_norm:
        return
    inner = optimizer.optimizer  # the norm of DeepSpeed's own Muon is that of its update
    if type(inner) in (torch.optim.Adam, torch.optim.AdamW) or isinstance(inner, MatrixOptimizer):
        optimizer.check_overflow = lambda partition_gradients=True: None
