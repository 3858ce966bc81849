"""Keeps ZeRO from copying a whole gradient to float64 in order to take its norm.

For the embeddings of a large vocabulary, that copy would set the peak memory of a step.
"""

from collections.abc import Sequence
from typing import Any

import torch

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
