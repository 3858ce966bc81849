"""Attention for packed micro-batches, in which several sequences lie end to end in one row.

Each sequence attends to itself alone, and no mask of the whole row is built. Importing this module registers
the implementation with transformers, which then asks `_mask` for each kind of layer's mask, and hands that
to `attend` in the layer. So windows are read from the model's own masks, and not from its family.

A packed micro-batch's mask has one of two shapes:

- `[1, 1, 0, window]`, with no elements: causal attention within a sliding window, or without if that is 0.
- `[1, 1, longest, longest]`: any other pattern, for the longest sequence. A shorter one takes its corner.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.integrations import sdpa_attention
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from workbench.nn.fusing import unfused

PACKED = "packed"
"""The value for `attn_implementation`. Inputs that are not packed still get transformers' own attention."""

MIN_QUERIES = 256
"""Under a sliding window, the fewest queries in one call. Smaller calls would save less than they cost."""

_BEYOND_SDPA = ("softcap", "s_aux", "sinks")  # soft-capping, and two names for attention sinks
_NEVER_SKIPPED = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
_transformers_shares_keys = sdpa_attention.use_gqa_in_sdpa
_longest: ContextVar[int | None] = ContextVar("longest", default=None)


@contextmanager
def packed_masks(lengths: list[int]) -> Iterator[None]:
    """Within this context, a model's masks are those for packed sequences of these lengths."""
    token = _longest.set(max(lengths))
    try:
        yield
    finally:
        _longest.reset(token)


def refuse_unseparated(module: torch.nn.Module) -> None:
    """Raise if the micro-batch is packed. For a module that was not told where the sequences end."""
    if _longest.get():
        raise NotImplementedError(f"{type(module).__name__} is not told where packed sequences end")


def needs_eager(options: dict[str, Any]) -> bool:
    """Whether a layer asks for something that SDPA cannot do."""
    return any(options.get(name) is not None for name in _BEYOND_SDPA)


def _has_flash(states: torch.Tensor) -> bool:
    """FlashAttention needs an Ampere or newer GPU, and 16 bits."""
    is_half = states.element_size() == 2
    return states.is_cuda and is_half and torch.cuda.get_device_capability(states.device) >= (8, 0)


def _can_use_flash(query: torch.Tensor, value: torch.Tensor, options: dict[str, Any]) -> bool:
    """Its variable-length kernel also needs one head size that is a multiple of 8."""
    return (
        _has_flash(query)
        and not options.get("dropout")
        and not needs_eager(options)
        and query.shape[-1] in range(8, 257, 8)
        and query.shape[-1] == value.shape[-1]  # under latent attention they differ
    )


def _flash(
    states: list[torch.Tensor], bounds: torch.Tensor, longest: int, window: int, scale: float | None
) -> torch.Tensor:
    """Attend in one variable-length kernel. `states` are the query, key and value."""
    from torch.nn.attention.varlen import varlen_attn

    # From [1, heads, tokens, size] to [tokens, heads, size].
    query, key, value = (state[0].transpose(0, 1) for state in states)
    # Under grouped-query attention, several query heads share each key and value head.
    key, value = (state.repeat_interleave(query.shape[1] // state.shape[1], 1) for state in (key, value))
    reach = (window - 1, 0)  # how many tokens to the left, where -1 is any number, and none to the right
    output: Any = varlen_attn(
        query, key, value, bounds, bounds, longest, longest, scale=scale, window_size=reach
    )
    return output[None]


def attend_densely(
    module: torch.nn.Module, states: list[torch.Tensor], mask: torch.Tensor | None, options: dict[str, Any]
) -> torch.Tensor:
    """Attend with SDPA or, where that cannot, with the model's own eager code. No mask means a causal one."""
    query, key, value = states
    if not needs_eager(options):
        return sdpa_attention_forward(module, query, key, value, mask, **options)[0]
    if mask is None and query.shape[2] > 1:
        mask = query.new_ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool).tril()
    if mask is not None and mask.dtype == torch.bool:
        # Left padding has no key to attend to. With all of its scores masked, fp16 would give NaN.
        is_masked = ~mask & mask.any(-1, keepdim=True)
        mask = query.new_zeros(mask.shape).masked_fill(is_masked, torch.finfo(query.dtype).min)
    eager = sys.modules[type(module).__module__].eager_attention_forward
    return eager(module, query, key, value, mask, **options)[0]


def _in_window(
    module: torch.nn.Module, states: list[torch.Tensor], window: int, options: dict[str, Any]
) -> Iterator[torch.Tensor]:
    """Attend a block of queries at a time, each to the keys in its reach, so that the cost is linear."""
    query, key, value = states
    positions = torch.arange(query.shape[2], device=query.device)
    size = max(window, MIN_QUERIES)
    for number, block in enumerate(query.split(size, 2)):
        start = number * size
        reach = slice(max(start - window + 1, 0), start + size)
        distance = positions[start : start + size, None] - positions[reach]
        mask = (distance >= 0) & (distance < window)
        yield attend_densely(module, [block, key[:, :, reach], value[:, :, reach]], mask[None, None], options)


def _refuse_token_pairs(options: dict[str, Any]) -> None:
    """Raise on an argument that selects or biases keys, which would be ignored or cut wrongly."""
    for name, value in options.items():
        if torch.is_tensor(value) and value.ndim > 2 and name != "position_ids":
            raise NotImplementedError(f"packed attention cannot apply the model's `{name}`")


def attend(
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
    states = [query, key, value]
    if through_cache := options.pop("through_cache", None):  # while sampling; see `kv_cache.py`
        return through_cache(module, states, attention_mask, options), None
    if packed_lengths is None:
        refuse_unseparated(module)
        return attend_densely(module, states, attention_mask, options), None
    _refuse_token_pairs(options)
    pattern, window = attention_mask, 0
    if attention_mask is not None and not attention_mask.numel():
        pattern, window = None, attention_mask.shape[3]
    if pattern is None and packed_bounds is not None and _can_use_flash(query, value, options):
        return _flash(states, packed_bounds, max(packed_lengths), window, options.get("scaling")), None
    outputs: list[torch.Tensor] = []
    for length, *sequence in zip(packed_lengths, *(x.split(packed_lengths, 2) for x in states), strict=True):
        if 0 < window < length:
            outputs += _in_window(module, sequence, window, options)
        else:
            corner = None if pattern is None else pattern[:, :, :length, :length]
            outputs.append(attend_densely(module, sequence, corner, options))
    return torch.cat(outputs, 1), None


def _mask(**options: Any) -> torch.Tensor | None:
    """Build SDPA's mask or, for a packed micro-batch, one of the two that this module's docstring has."""
    longest = _longest.get()
    if longest is None:
        return _mask_without_waiting(**options)
    # transformers allows the skip only for a causal mask, perhaps local, with nothing laid over it.
    if options.get("allow_is_causal_skip"):
        size = options.get("local_size") or 0
        is_chunked = size == getattr(options["config"], "attention_chunk_size", None)
        if size >= longest or not size or not is_chunked:
            window = size if size < longest else 0
            return torch.empty(1, 1, 0, window, dtype=torch.bool, device=options["device"])
    one_sequence = {"q_length": longest, "kv_length": longest, "attention_mask": None}
    return sdpa_mask(**options | one_sequence | _NEVER_SKIPPED)


def _mask_without_waiting(**options: Any) -> torch.Tensor | None:
    """Build SDPA's mask. `collate` says whether there is any padding, or the host would ask the GPU."""
    padding = options.get("attention_mask")
    has_padding = getattr(padding, "has_padding", None)
    if padding is None or has_padding is None or padding.shape[1] != options.get("kv_length"):
        return sdpa_mask(**options)
    if has_padding:
        return sdpa_mask(**options | _NEVER_SKIPPED)
    return sdpa_mask(**options | {"attention_mask": None})


def _can_share_keys(mask: torch.Tensor | None, key: torch.Tensor, value: torch.Tensor) -> bool:
    """Whether SDPA is given grouped-query attention's keys as they are, and not a copy for each query head.

    On CUDA only FlashAttention takes them so. Without it, SDPA falls to a kernel that stores every score.
    """
    return _transformers_shares_keys(mask, key, value) and (not key.is_cuda or _has_flash(key))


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


AttentionInterface.register(PACKED, attend)
AttentionMaskInterface.register(PACKED, _mask)
AttentionMaskInterface.register("sdpa", _mask_without_waiting)
sdpa_attention.use_gqa_in_sdpa = _can_share_keys
# On an H100 SDPA would choose cuDNN, which makes a new plan for each new shape, and few shapes come twice.
torch.backends.cuda.enable_cudnn_sdp(False)
