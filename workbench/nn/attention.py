"""Attention for packed micro-batches, in which several sequences lie end to end in one row.

Each sequence attends causally to itself alone, and no attention mask is built. Importing this module
registers the implementation with transformers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from workbench.nn.fusing import unfused

PACKED = "packed"
"""The value for `attn_implementation`. Inputs that are not packed still get transformers' own SDPA."""


def _can_use_flash(query: torch.Tensor, dropout: float) -> bool:
    """FlashAttention needs an Ampere or newer GPU, 16 bits, and a head size that is a multiple of 8."""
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
    """Attend in one variable-length kernel. `states` are the query, key and value."""
    from torch.nn.attention.varlen import varlen_attn

    # From [1, heads, tokens, size] to [tokens, heads, size].
    query, key, value = (state[0].transpose(0, 1) for state in states)
    # Under grouped-query attention, several query heads share each key and value head.
    key, value = (state.repeat_interleave(query.shape[1] // state.shape[1], 1) for state in (key, value))
    causal = (-1, 0)  # any number of tokens to the left, and none to the right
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
    """transformers calls this in every layer. `batches.collate` supplies the two `packed_` arguments."""
    if packed_lengths is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if _can_use_flash(query, options.get("dropout", 0.0)):
        return _flash([query, key, value], packed_bounds, max(packed_lengths), options.get("scaling")), None
    queries, keys, values = (state.split(packed_lengths, 2) for state in (query, key, value))
    outputs = [
        sdpa_attention_forward(module, *sequence, None, **options)[0]
        for sequence in zip(queries, keys, values, strict=True)
    ]
    return torch.cat(outputs, 1), None


def _mask(*arguments: Any, attention_mask: torch.Tensor | None = None, **options: Any) -> Any:
    """Build a mask only for padded inputs."""
    if attention_mask is None:
        return None
    return sdpa_mask(*arguments, attention_mask=attention_mask, **options)


def _own_attention(module: torch.nn.Module, default: str = "eager") -> Iterator[tuple[Any, str]]:
    """Yield each config in the module that is set to `PACKED`, with transformers' choice for it."""
    if isinstance(module, PreTrainedModel):
        default = module.get_correct_attn_implementation(None)
    config = vars(module).get("config")
    if isinstance(config, PreTrainedConfig) and config._attn_implementation == PACKED:
        yield config, default
    for child in module.children():
        yield from _own_attention(child, default)


def _switch(config: Any, implementation: str) -> None:
    config._attn_implementation = {"": implementation}  # in this form, nested configs keep theirs


def stop_packing(model: torch.nn.Module) -> None:
    """Give a model the attention that transformers would choose. It then takes only padded micro-batches."""
    for config, implementation in list(_own_attention(model)):
        _switch(config, implementation)


@contextmanager
def plain_transformers(model: torch.nn.Module) -> Iterator[None]:
    """Within this context the model has transformers' own attention, and nothing fused or compiled.

    Under gradient checkpointing the backward pass belongs inside too, since it runs the layers again.
    """
    packed = [config for config, _ in _own_attention(model)]
    stop_packing(model)
    try:
        with unfused(model):
            yield
    finally:
        for config in packed:
            _switch(config, PACKED)


AttentionInterface.register(PACKED, _attend)
AttentionMaskInterface.register(PACKED, _mask)
