"""What a tiled MLP and offloaded activations take. `nn/tiling.py` and `nn/offloading.py` do the work.

As in `estimate.py`, w is the size of one number in the training dtype, and T the tokens of a micro-batch.
"""

import math

from workbench.ds.plan import Plan
from workbench.dtypes import DTYPES
from workbench.memory.workload import FP32_BYTES, Network, Workload

MAX_TILES = 16
MIN_TILE_TOKENS = 1024
OFFLOAD_BLOCK_BYTES = 16 << 20
"""A layer's input goes to host memory in blocks of this size."""
UNTILED_FAMILIES = (
    "bart", "biogpt", "bloom", "ctrl", "electra", "falcon_mamba", "gpt_neox_japanese", "mamba", "mamba2",
    "mpt", "openai-gpt", "opt", "recurrent_gemma", "rwkv", "xglm", "xlstm", "zamba", "zamba2",
)  # fmt: skip
"""Those whose MLP is no module of its own in a layer, or takes a second input, as in BERT and its kin too."""


def tile_tokens(tokens: int) -> int:
    """Return how many of a micro-batch's tokens a tiled MLP takes at a time.

    Even a short micro-batch has two tiles, so that the self-check's examples show whether an MLP may be cut.
    """
    return min(max(math.ceil(tokens / MAX_TILES), MIN_TILE_TOKENS), math.ceil(tokens / 2))


def can_tile(network: Network) -> bool:
    """Say whether `nn/tiling.py` finds MLPs to tile in the network. Experts are never tiled."""
    shape = network.shape
    return not (shape.experts or shape.family in UNTILED_FAMILIES or "bert" in shape.family)


def is_tiled(network: Network, plan: Plan) -> bool:
    """Say whether the network's MLPs are tiled under this plan."""
    return plan.tiled_mlp and can_tile(network)


def instead_of_mlp(network: Network, plan: Plan, tokens: int) -> float:
    """Return the bytes per token that a tiled layer's backward pass holds in place of `Network.mlp_bytes`.

    That is the larger of two things which are never there together: one tile's activations and gradients,
    and the gradients of attention.
    """
    shape, dtype_bytes = network.shape, DTYPES[plan.dtype].bytes
    sums = FP32_BYTES * network.trained_parameters / shape.layers  # of the tiles' gradients
    tile = (2 * network.mlp_bytes(dtype_bytes) * tile_tokens(tokens) + sums) / tokens
    # Those of its output, queries, keys and values, and the queries' again in fp32.
    attention = (4 * dtype_bytes + FP32_BYTES) * shape.query_width
    return max(tile, attention)


def offloaded_inputs(workload: Workload, plan: Plan, tokens: int) -> int:
    """Return the host memory that the inputs of the trained layers take: w T hidden each, in whole blocks."""
    if not plan.offload_activations:
        return 0
    blocks = 0
    for network in workload.networks:
        if network.is_trained:
            size = DTYPES[plan.dtype].bytes * tokens * network.shape.hidden
            blocks += network.shape.layers * math.ceil(size / OFFLOAD_BLOCK_BYTES)
    return blocks * OFFLOAD_BLOCK_BYTES
