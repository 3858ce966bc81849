"""Works out a transformer's sizes and parameter count from its config.json, for the memory plan."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from workbench.config.project import Project
from workbench.errors import WorkbenchError
from workbench.models.config import POSITION_KEYS, model_config
from workbench.models.defaults import config_with_defaults
from workbench.models.locate import locate_model
from workbench.models.state_layers import StateWidths, state_widths

# A family is a value of `model_type`. These families' parameters are counted exactly, provided that the
# config states each of the listed keys, instead of leaving it to a default, and turns on no extra weights.
_LLAMA_KEYS = (
    "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "vocab_size",
    "intermediate_size",
)  # fmt: skip
_KEYS_FOR_EXACT_COUNT = {
    "gpt2": ("n_embd", "n_layer", "n_positions", "vocab_size"),
    "llama": _LLAMA_KEYS,
    "mistral": _LLAMA_KEYS,
    "qwen2": _LLAMA_KEYS,
    "qwen3": (*_LLAMA_KEYS, "head_dim"),
    "mixtral": (*_LLAMA_KEYS, "num_local_experts"),
}
_KEYS_FOR_EXTRA_WEIGHTS = ("attention_bias", "mlp_bias", "add_cross_attention")
_SHARED_EXPERT_KEYS = (
    "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size",
)  # fmt: skip

_FAMILIES_WITH_UNGATED_MLP = (
    "gpt2", "gpt_neo", "gpt_neox", "gptj", "gpt_bigcode", "opt", "bloom", "falcon", "phi", "starcoder2",
    "nemotron", "nemotron_h",
)  # fmt: skip
# These two are the beginnings of families' names, so that `gemma3` covers `gemma3_text` and `gemma3n`.
_FAMILIES_WITH_QK_NORM = ("qwen3", "olmo2", "olmo3", "gemma3", "gemma4", "lfm2")
_FAMILIES_WITH_OUTPUT_NORMS = ("gemma2", "gemma3", "gemma4")  # after the attention and after the MLP
_FAMILIES_WITH_SINKS = ("gpt_oss", "granite_swa", "granitemoe_swa", "mimo_v2_flash")
_FAMILIES_TIED_BY_DEFAULT = (
    "gpt2", "gpt_neo", "gpt_bigcode", "opt", "bloom", "gemma", "gemma2", "gemma3_text",
)  # fmt: skip

# Bounds on what a config.json is believed, so that a damaged one cannot exhaust memory.
_MAX_SIZE = 10**8
_MAX_LAYERS = 10_000


class Linear(NamedTuple):
    """A linear layer's weight matrix, which LoRA can adapt and QLoRA can quantize."""

    name: str
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Shape:
    """The sizes of a transformer that decide its memory use."""

    family: str
    """The `model_type` of its config.json."""
    hidden: int
    """The width of the residual stream."""
    layers: int
    heads: int
    """The number of query heads."""
    query_width: int
    """The width of the queries, over all heads."""
    key_width: int
    """The width of the keys, which is also that of the values. Grouped-query attention makes it smaller."""
    mlp_width: int
    """The width of the MLP, summed over the experts that one token visits."""
    experts: int
    """The number of routed experts in a layer. 0 if the model has none."""
    experts_per_token: int
    """How many of those one token visits."""
    extra_norm_width: int
    """The total width of a layer's norms beyond the usual two."""
    gated: bool
    """Whether the MLP has a gate projection, as SwiGLU does."""
    slow_gelu: bool
    """Whether the activation is GPT-2's GELU, a chain of operations that each keep their input."""
    clamps_gate: bool
    """Whether the activation is gpt-oss's clamped SwiGLU, which is such a chain too."""
    caps_scores: bool
    """Whether attention has soft-capping, which no fused kernel of torch computes."""
    has_sinks: bool
    """Whether attention has sinks, which none computes either."""
    window: int
    """How many tokens the layers with a sliding window attend to."""
    windowed_layers: int
    state: StateWidths
    """What the layers that carry state keep of a token."""
    vocabulary: int
    positions: int | None
    """The context length, if the config states one."""
    tied: bool
    """Whether the output head shares the embedding's weights."""
    parameters: int
    """The parameter count of the language model, with its output head."""
    linears: tuple[Linear, ...]
    """The linear layers of every transformer layer, except those of routed experts."""
    expert_linears: tuple[Linear, ...]
    """The matrices of one routed expert in every layer that has experts, with gate and up as one."""
    exact: bool
    """Whether `parameters` and `linears` are exact. Otherwise they are those of a Llama of these sizes."""

    @property
    def embedding(self) -> int:
        """The parameter count of the token embedding."""
        return self.vocabulary * self.hidden

    @property
    def layer_parameters(self) -> int:
        """The parameter count of an average layer."""
        return (self.without_head - self.embedding) // self.layers

    @property
    def without_head(self) -> int:
        """The parameter count without the output head."""
        return self.parameters if self.tied else self.parameters - self.embedding


def _size(config: dict[str, Any], *names: str, default: int | None = None) -> int:
    """Read a size that families call by different names. Of one size for each layer, take the largest."""
    value = next((config[name] for name in names if config.get(name)), default)
    if isinstance(value, list):
        value = max(value)
    if type(value) is not int or not 0 <= value < _MAX_SIZE:
        raise ValueError(f"its config.json gives no usable {names[0]}")
    return value


def _attention_linears(family: str, hidden: int, query_width: int, key_width: int) -> list[Linear]:
    if family == "gpt2":
        return [Linear("attn.c_attn", hidden, 3 * hidden), Linear("attn.c_proj", hidden, hidden)]
    return [
        Linear("self_attn.q_proj", hidden, query_width),
        Linear("self_attn.k_proj", hidden, key_width),
        Linear("self_attn.v_proj", hidden, key_width),
        Linear("self_attn.o_proj", query_width, hidden),
    ]


def _mlp_linears(family: str, hidden: int, width: int, gated: bool) -> list[Linear]:
    if family == "gpt2":
        return [Linear("mlp.c_fc", hidden, width), Linear("mlp.c_proj", width, hidden)]
    gate = [Linear("mlp.gate_proj", hidden, width)] if gated else []
    return [*gate, Linear("mlp.up_proj", hidden, width), Linear("mlp.down_proj", width, hidden)]


def _weight_count(linears: list[Linear]) -> int:
    return sum(linear.inputs * linear.outputs for linear in linears)


def _layers_with_experts(config: dict[str, Any], layers: int) -> int:
    """Count the layers that have routed experts, in a model where some do."""
    if isinstance(kinds := config.get("layers_block_type"), list) and "moe" in kinds:
        return kinds.count("moe")
    if isinstance(numbers := config.get("moe_layers"), list):
        return min(len(numbers), layers)
    return max(layers - _size(config, "first_k_dense_replace", "num_dense_layers", default=0), 0)


def _is_counted_exactly(family: str, config: dict[str, Any]) -> bool:
    if family not in _KEYS_FOR_EXACT_COUNT or any(config.get(key) for key in _KEYS_FOR_EXTRA_WEIGHTS):
        return False
    return all(config.get(key) for key in _KEYS_FOR_EXACT_COUNT[family])


def shape_from(config: dict[str, Any]) -> Shape:
    """Read the shape from the keys that a config.json states. Raise ValueError if a size is missing."""
    family = str(config.get("model_type"))
    if isinstance(config.get("text_config"), dict):  # a multimodal model nests its language model's sizes
        ties_head = {"tie_word_embeddings": True} if config.get("tie_word_embeddings") else {}
        config = config | config["text_config"] | ties_head

    hidden = _size(config, "hidden_size", "n_embd", "d_model", "dim", "n_embed")
    layers = min(_size(config, "num_hidden_layers", "n_layer", "num_layers", "n_layers"), _MAX_LAYERS)
    heads = _size(config, "num_attention_heads", "n_head", "num_heads", "n_heads", default=1)
    head_width = _size(config, "head_dim", default=hidden // heads)
    vocabulary = _size(config, "vocab_size")
    query_width = heads * head_width
    key_width = _size(config, "num_key_value_heads", default=heads) * head_width
    if config.get("kv_lora_rank") and config.get("qk_nope_head_dim"):
        # Latent attention expands its keys for every head, and `head_dim` is only their rotary part.
        query_width = heads * (
            _size(config, "qk_nope_head_dim") + _size(config, "qk_rope_head_dim", default=0)
        )
        key_width = query_width

    # In a mixture of experts, `mlp_width` is one routed expert's. Every token visits the shared experts.
    experts = _size(config, "num_local_experts", "num_experts", "n_routed_experts", default=0)
    width_keys = ["intermediate_size", "n_inner", "ffn_dim", "hidden_dim"]
    if experts:
        width_keys.insert(0, "moe_intermediate_size")
    mlp_width = _size(config, *width_keys, default=4 * hidden)
    shared_width = _size(config, "n_shared_experts", default=0) * mlp_width
    if config.get("enable_moe_block"):  # Gemma 4 keeps its plain MLP beside the experts
        shared_width = _size(config, "intermediate_size")
    shared_width = _size(config, *_SHARED_EXPERT_KEYS, default=shared_width)
    positions = _size(config, *POSITION_KEYS, default=0)
    experts_per_token = _size(config, "num_experts_per_tok", "top_k_experts", default=2) if experts else 0

    gated = family not in _FAMILIES_WITH_UNGATED_MLP and "bert" not in family
    tied = bool(config.get("tie_word_embeddings", family in _FAMILIES_TIED_BY_DEFAULT))
    attention = _attention_linears(family, hidden, query_width, key_width)
    mlp = _mlp_linears(family, hidden, mlp_width, gated)

    expert_layers = _layers_with_experts(config, layers) if experts else 0
    dense_width = _size(config, "intermediate_size_mlp", "intermediate_size", default=mlp_width)
    dense_mlp = _mlp_linears(family, hidden, dense_width, gated) if experts else mlp
    dense_layers = layers - expert_layers
    if isinstance(kinds := config.get("layers_block_type"), list) and "moe" in kinds:
        dense_layers = kinds.count("mlp")  # in Nemotron-H each layer is a mixer, an MLP or experts
    shared_mlp = _mlp_linears(family, hidden, shared_width, gated) if shared_width else []
    linears = attention * layers + dense_mlp * dense_layers + shared_mlp * expert_layers
    routed = expert_layers * experts * (_weight_count(mlp) + hidden)  # the experts and their routers

    if family == "gpt2":
        # Two LayerNorms with biases (4 x hidden), and the linears' biases (5 x hidden + the MLP's width).
        per_layer = 9 * hidden + mlp_width
        outside_layers = (2 + positions) * hidden  # the last LayerNorm, and the position embedding
    else:
        per_layer = 2 * hidden  # two RMSNorms
        outside_layers = hidden  # the last RMSNorm
    if family == "qwen2":
        per_layer += query_width + 2 * key_width  # the biases of the queries, keys and values
    if family == "qwen3":
        per_layer += 2 * head_width  # the norms of the queries and keys
    outside_layers += vocabulary * hidden * (1 if tied else 2)  # the embedding and the output head

    extra_norm_width = 0
    if family.startswith(_FAMILIES_WITH_QK_NORM):
        extra_norm_width += query_width + key_width
    if family.startswith(_FAMILIES_WITH_OUTPUT_NORMS):
        extra_norm_width += 2 * hidden
    activation = config.get("activation_function", "gelu_new" if family == "gpt2" else "")
    up = Linear("gate_up_proj", hidden, 2 * mlp_width) if gated else Linear("up_proj", hidden, mlp_width)
    kinds, window = config.get("layer_types"), config.get("sliding_window")
    has_window = isinstance(kinds, list) and type(window) is int and 0 < window < _MAX_SIZE
    windowed_layers = config["layer_types"].count("sliding_attention") if has_window else 0
    return Shape(
        family=family,
        hidden=hidden,
        layers=layers,
        heads=heads,
        query_width=query_width,
        key_width=key_width,
        mlp_width=mlp_width * max(experts_per_token, 1) + shared_width,
        experts=experts,
        experts_per_token=experts_per_token,
        extra_norm_width=extra_norm_width,
        gated=gated,
        slow_gelu=activation == "gelu_new",
        clamps_gate=family == "gpt_oss",
        caps_scores=bool(config.get("attn_logit_softcapping")),
        has_sinks=family in _FAMILIES_WITH_SINKS,
        window=_size(config, "sliding_window") if windowed_layers else 0,
        windowed_layers=windowed_layers,
        state=state_widths(config),
        vocabulary=vocabulary,
        positions=positions or None,
        tied=tied,
        parameters=_weight_count(linears) + routed + layers * per_layer + outside_layers,
        linears=tuple(linears),
        expert_linears=(up, Linear("down_proj", mlp_width, hidden)) * expert_layers,
        exact=_is_counted_exactly(family, config),
    )


def shape_of(project: Project, model: str) -> Shape:
    """Read a model's shape, with its family's defaults for the keys that its config.json leaves out.

    transformers is imported for those, unless the config states all that a formula needs. Raise ValueError
    if it does not give a transformer's sizes.
    """
    with suppress(ValueError):
        shape = shape_from(model_config(project, model))
        if shape.exact and shape.positions:
            return shape
    return shape_from(config_with_defaults(project, model))


def hidden_size_of(project: Project, model: str | None = None) -> Callable[[], int | None]:
    """Return a function that gives the model's hidden size, or None if that cannot be read.

    DeepSpeed bucket sizes that are set to "auto" follow from it. It is lazy because the config may have to be
    downloaded, and most projects have no such value.
    """

    @cache
    def hidden_size() -> int | None:
        with suppress(WorkbenchError, ValueError):
            return shape_of(project, model or locate_model(project)).hidden
        return None

    return hidden_size
