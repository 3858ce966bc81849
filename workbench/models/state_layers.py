"""Says what autograd keeps in the layers that carry state: gated delta networks and Mamba-2.

The figures are those of transformers' plain PyTorch code, which works in fp32 on chunks of a sequence. With
the `flash-linear-attention` or `mamba_ssm` package these layers keep less.
"""

from typing import Any, NamedTuple

_DELTA_CHUNK = 64


class StateWidths(NamedTuple):
    """How many numbers are kept of one token, on average over all of a model's layers."""

    in_fp32: float = 0
    in_dtype: float = 0


def _sizes(config: dict[str, Any], *alternatives: str) -> list[int]:
    """Read sizes that each go by one of several names, given with spaces between. [] if one is missing."""
    found = [next((config[name] for name in names.split() if name in config), 0) for names in alternatives]
    return found if all(type(size) is int and size > 0 for size in found) else []


def _of_one_layer(config: dict[str, Any]) -> StateWidths:
    delta = ("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
    if sizes := _sizes(config, *delta):
        key_heads, heads, key, value = sizes
        # Copies of the keys and values, five rows of a chunk's square, and a part of each chunk's state.
        per_head = 8 * key + 6 * value + 5 * _DELTA_CHUNK + key * value / _DELTA_CHUNK
        return StateWidths(heads * per_head, 4 * key_heads * key + 5 * heads * value)
    if sizes := _sizes(
        config,
        "mamba_n_heads mamba_num_heads num_heads",
        "mamba_d_head mamba_head_dim head_dim",
        "mamba_d_state ssm_state_size state_size",
        "mamba_chunk_size chunk_size",
    ):
        heads, width, state, chunk = sizes
        per_head = 10 * width + 5 * state + 3 * chunk + 2 * width * state / chunk
        return StateWidths(heads * per_head, 4 * heads * width)
    return StateWidths()


def state_widths(config: dict[str, Any]) -> StateWidths:
    """Read the widths from a text model's config. They are 0 if it has no such layers."""
    kinds = config.get("layer_types") or config.get("layers_block_type")
    share = 1.0
    if isinstance(kinds, list) and kinds:
        share = sum(kind in ("linear_attention", "mamba", "hybrid") for kind in kinds) / len(kinds)
    return StateWidths(*(share * width for width in _of_one_layer(config)))
