"""Causal attention within each of several examples that lie end to end, with no mask."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

PACKED = "packed"
"""As `attn_implementation`. Inputs that are not packed get transformers' own sdpa."""


def _has_flash(query: torch.Tensor, dropout: float) -> bool:
    return (
        query.is_cuda
        and query.element_size() == 2
        and not dropout
        and query.shape[-1] in range(8, 257, 8)
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def _flash(
    states: list[torch.Tensor], bounds: torch.Tensor, longest: int, scale: float | None
) -> torch.Tensor:
    from torch.nn.attention.varlen import varlen_attn

    query, key, value = (state[0].transpose(0, 1) for state in states)
    key, value = (state.repeat_interleave(query.shape[1] // state.shape[1], 1) for state in (key, value))
    causal = (-1, 0)
    output: Any = varlen_attn(
        query, key, value, bounds, bounds, longest, longest, scale=scale, window_size=causal
    )
    return output[None]


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    packed_lengths: list[int] | None = None,
    packed_bounds: Any = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if packed_lengths is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if _has_flash(query, options.get("dropout", 0.0)):
        return _flash([query, key, value], packed_bounds, max(packed_lengths), options.get("scaling")), None
    examples = zip(*(state.split(packed_lengths, 2) for state in (query, key, value)), strict=True)
    return torch.cat([sdpa_attention_forward(module, *own, None, **options)[0] for own in examples], 1), None


def _mask(*arguments: Any, attention_mask: torch.Tensor | None = None, **options: Any) -> Any:
    return None if attention_mask is None else sdpa_mask(*arguments, attention_mask=attention_mask, **options)


AttentionInterface.register(PACKED, _attend)
AttentionMaskInterface.register(PACKED, _mask)
