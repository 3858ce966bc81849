"""Attention for packed micro-batches, in which several sequences lie end to end in one row.

Each sequence attends to itself alone, and no mask of the whole row is built. Importing this module registers
the implementation with transformers, which then asks `_mask` for each kind of layer's mask, and hands that
to `attend` in the layer. So windows are read from the model's own masks, and not from its family.

A packed micro-batch's mask has one of two shapes:

- `[1, 1, 0, window]`, with no elements: causal attention within a sliding window, or without if that is 0.
- `[1, 1, longest, longest]`: any other pattern, for the longest sequence. A shorter one takes its corner.

A sequence that borrows a prefix (see `prefixes.py`) has fewer queries than keys, and its keys and values are
gathered from the row. Kept for the backward pass, those copies would grow with every completion of a prompt.
They are made again instead, which repeats attention's forward pass, so sharing adds no memory to a token.
A CPU has a quicker way for plain causal attention, in `two_part_attention.py`.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.integrations import sdpa_attention
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from workbench.nn.fusing import unfused
from workbench.nn.two_part_attention import TwoPartAttention

PACKED = "packed"
"""The value for `attn_implementation`. Inputs that are not packed still get transformers' own attention."""

MIN_QUERIES = 256
"""Under a sliding window, the fewest queries in one call. Smaller calls would save less than they cost."""

_BEYOND_SDPA = ("softcap", "s_aux", "sinks")  # soft-capping, and two names for attention sinks
_NEVER_SKIPPED = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
_transformers_shares_keys = sdpa_attention.use_gqa_in_sdpa
_longest: ContextVar[int | None] = ContextVar("longest", default=None)


@dataclass(frozen=True)
class WholeSequences:
    """The sequences of a packed row together with the prefixes that they borrow, as if laid end to end."""

    lengths: list[int]
    bounds: torch.Tensor
    """Where each would begin, and where the last would end."""
    positions: torch.Tensor
    """For each of their tokens, where the row holds it."""
    prefixes: list[tuple[slice, torch.Tensor]]
    """For each run of sequences that borrow one prefix: their span of the row, and the prefix's positions."""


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


def _can_use_two_parts(states: list[torch.Tensor], options: dict[str, Any]) -> bool:
    """A CPU's fused kernel needs one dtype and one head size, whose numbers lie side by side."""
    is_alike = len({(state.dtype, state.shape[-1]) for state in states}) == 1
    is_plain = not options.get("dropout") and not needs_eager(options)
    return not states[0].is_cuda and is_plain and is_alike and all(state.stride(-1) == 1 for state in states)


def _flash(
    states: list[torch.Tensor],
    bounds: tuple[torch.Tensor, torch.Tensor],
    longest: tuple[int, int],
    window: int,
    scale: float | None,
) -> torch.Tensor:
    """Attend in one variable-length kernel. `states` are the query, key and value.

    `bounds` and `longest` are of the queries, and of the keys. The kernel aligns a sequence's last query with
    its last key.
    """
    from torch.nn.attention.varlen import varlen_attn

    # From [1, heads, tokens, size] to [tokens, heads, size].
    query, key, value = (state[0].transpose(0, 1) for state in states)
    # Under grouped-query attention, several query heads share each key and value head.
    key, value = (state.repeat_interleave(query.shape[1] // state.shape[1], 1) for state in (key, value))
    reach = (window - 1, 0)  # how many tokens to the left, where -1 is any number, and none to the right
    output: Any = varlen_attn(query, key, value, *bounds, *longest, scale=scale, window_size=reach)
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


def _with_gathered_keys(
    attend: Callable[[list[torch.Tensor]], torch.Tensor],
    states: list[torch.Tensor],
    positions: torch.Tensor,
    options: dict[str, Any],
) -> torch.Tensor:
    """Attend to the row's keys and values at `positions`. The backward pass gathers and attends again."""

    def gather_and_attend(query: torch.Tensor, *of_row: torch.Tensor) -> torch.Tensor:
        gathered = (state.transpose(1, 2).index_select(1, positions).transpose(1, 2) for state in of_row)
        return attend([query, *gathered])

    has_dropout = bool(options.get("dropout"))
    return checkpoint(gather_and_attend, *states, use_reentrant=False, preserve_rng_state=has_dropout)


def _runs(lengths: list[int], max_tokens: int) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of each run of sequences that together have at most `max_tokens`."""
    start = tokens = 0
    for index, length in enumerate(lengths):
        if tokens + length > max_tokens:
            yield start, index
            start, tokens = index, 0
        tokens += length
    yield start, len(lengths)


def _flash_with_prefixes(
    states: list[torch.Tensor],
    lengths: list[int],
    bounds: torch.Tensor,
    whole: WholeSequences,
    window: int,
    options: dict[str, Any],
) -> Iterator[torch.Tensor]:
    """Attend in a few variable-length kernels, none of which gathers more keys than the row has."""
    query, key, value = states
    runs = list(_runs(whole.lengths, key.shape[2]))
    queries = query.split([sum(lengths[start:stop]) for start, stop in runs], 2)
    positions = whole.positions.split([sum(whole.lengths[start:stop]) for start, stop in runs])
    for (start, stop), of_run, gathered in zip(runs, queries, positions, strict=True):
        of_queries, of_keys = (each[start : stop + 1] - each[start] for each in (bounds, whole.bounds))
        longest = max(lengths[start:stop]), max(whole.lengths[start:stop])
        attend = partial(
            _flash, bounds=(of_queries, of_keys), longest=longest, window=window, scale=options.get("scaling")
        )
        yield _with_gathered_keys(attend, [of_run, key, value], gathered, options)


def _last_rows(
    module: torch.nn.Module,
    pattern: torch.Tensor | None,
    window: int,
    options: dict[str, Any],
    states: list[torch.Tensor],
) -> torch.Tensor:
    """Attend with queries that belong to the last of the keys. A `pattern` needs all the sequence's keys."""
    queries, keys = states[0].shape[2], states[1].shape[2]
    if pattern is not None:
        return attend_densely(module, states, pattern[:, :, keys - queries : keys, :keys], options)
    if queries == keys and not 0 < window < keys:
        return attend_densely(module, states, None, options)
    mask = states[0].new_ones(1, 1, queries, keys, dtype=torch.bool).tril(keys - queries)
    if window:
        mask = mask.triu(keys - queries - window + 1)
    return attend_densely(module, states, mask, options)


def _dense_with_prefixes(
    module: torch.nn.Module,
    states: list[torch.Tensor],
    lengths: list[int],
    whole: WholeSequences,
    pattern: torch.Tensor | None,
    window: int,
    options: dict[str, Any],
) -> Iterator[torch.Tensor]:
    """Attend one sequence at a time, and where that needs a mask, a block of its queries at a time."""
    query, key, value = states
    attend = partial(_last_rows, module, pattern, window, options)
    parts = zip(*(state.split(lengths, 2) for state in states), strict=True)
    for own, positions in zip(parts, whole.positions.split(whole.lengths), strict=True):
        borrowed = len(positions) - own[0].shape[2]
        # A GPU would keep a copy of the keys for each query head, beside the row's own that borrowers keep.
        if not borrowed and not query.is_cuda:
            yield from _one_sequence(module, list(own), pattern, window, options)
            continue
        is_one_call = pattern is not None or not (borrowed or window)
        blocks = own[0].split(len(positions) if is_one_call else max(window, MIN_QUERIES), 2)
        for block, count in zip(blocks, accumulate(block.shape[2] for block in blocks), strict=True):
            stop = borrowed + count
            start = max(stop - block.shape[2] - window + 1, 0) if window else 0
            yield _with_gathered_keys(attend, [block, key, value], positions[start:stop], options)


def _one_sequence(
    module: torch.nn.Module,
    states: list[torch.Tensor],
    pattern: torch.Tensor | None,
    window: int,
    options: dict[str, Any],
) -> Iterator[torch.Tensor]:
    """Attend within a sequence that borrows nothing."""
    length = states[0].shape[2]
    if 0 < window < length:
        yield from _in_window(module, states, window, options)
    else:
        yield attend_densely(
            module, states, None if pattern is None else pattern[:, :, :length, :length], options
        )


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
    packed_whole: WholeSequences | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """transformers calls this in every layer. `batches.collate` supplies the `packed_` arguments."""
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
    is_flash = pattern is None and packed_bounds is not None and _can_use_flash(query, value, options)
    if packed_whole and pattern is None and not window and _can_use_two_parts(states, options):
        output = TwoPartAttention.apply(
            *states, packed_lengths, packed_whole.prefixes, options.get("scaling")
        )
        return output.transpose(1, 2), None
    outputs: list[torch.Tensor] = []
    if packed_whole and is_flash:
        outputs += _flash_with_prefixes(states, packed_lengths, packed_bounds, packed_whole, window, options)
    elif packed_whole:
        outputs += _dense_with_prefixes(
            module, states, packed_lengths, packed_whole, pattern, window, options
        )
    elif is_flash:
        bounds, longest = (packed_bounds, packed_bounds), (max(packed_lengths), max(packed_lengths))
        return _flash(states, bounds, longest, window, options.get("scaling")), None
    else:
        for sequence in zip(*(state.split(packed_lengths, 2) for state in states), strict=True):
            outputs += _one_sequence(module, list(sequence), pattern, window, options)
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
