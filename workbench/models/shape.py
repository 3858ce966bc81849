"""Works out a transformer's sizes and parameter count from its config.json, for the memory plan."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from workbench.config.project import Project
from workbench.errors import WorkbenchError
from workbench.models.config import POSITION_KEYS, model_config
from workbench.models.locate import locate_model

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

_FAMILIES_WITH_UNGATED_MLP = (
    "gpt2", "gpt_neo", "gpt_neox", "gptj", "gpt_bigcode", "opt", "bloom", "falcon", "phi", "starcoder2",
)  # fmt: skip
_FAMILIES_WITH_QK_NORM = ("qwen3", "qwen3_moe", "olmo2", "gemma3", "gemma3_text")
_FAMILIES_WITH_OUTPUT_NORMS = ("gemma2", "gemma3", "gemma3_text")  # after the attention and after the MLP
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
    extra_norm_width: int
    """The total width of a layer's norms beyond the usual two."""
    gated: bool
    """Whether the MLP has a gate projection, as SwiGLU does."""
    slow_gelu: bool
    """Whether the activation is GPT-2's GELU, a chain of operations that each keep their input."""
    vocabulary: int
    positions: int | None
    """The context length, if the config states one."""
    tied: bool
    """Whether the output head shares the embedding's weights."""
    parameters: int
    """The parameter count of the language model, with its output head."""
    linears: tuple[Linear, ...]
    """The linear layers of every transformer layer, except those of experts."""
    exact: bool
    """Whether `parameters` and `linears` are exact. Otherwise they are those of a Llama of these sizes."""

    @property
    def embedding(self) -> int:
        """The parameter count of the token embedding."""
        return self.vocabulary * self.hidden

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


def _is_counted_exactly(family: str, config: dict[str, Any]) -> bool:
    if family not in _KEYS_FOR_EXACT_COUNT or any(config.get(key) for key in _KEYS_FOR_EXTRA_WEIGHTS):
        return False
    return all(config.get(key) for key in _KEYS_FOR_EXACT_COUNT[family])


def shape_from(config: dict[str, Any]) -> Shape:
    """Read the shape from a config.json. Raise ValueError if it does not give a transformer's sizes."""
    family = str(config.get("model_type"))
    if isinstance(config.get("text_config"), dict):  # a multimodal model nests its language model's sizes
        config = config | config["text_config"]

    hidden = _size(config, "hidden_size", "n_embd", "d_model", "dim", "n_embed")
    layers = min(_size(config, "num_hidden_layers", "n_layer", "num_layers", "n_layers"), _MAX_LAYERS)
    heads = _size(config, "num_attention_heads", "n_head", "num_heads", "n_heads", default=1)
    head_width = _size(config, "head_dim", default=hidden // heads)
    vocabulary = _size(config, "vocab_size")
    query_width = heads * head_width
    key_width = _size(config, "num_key_value_heads", default=heads) * head_width

    # In a mixture of experts, `mlp_width` is one routed expert's. Every token visits the shared experts.
    experts = _size(config, "num_local_experts", "num_experts", "n_routed_experts", default=0)
    width_keys = ["intermediate_size", "n_inner", "ffn_dim", "hidden_dim"]
    if experts:
        width_keys.insert(0, "moe_intermediate_size")
    mlp_width = _size(config, *width_keys, default=4 * hidden)
    shared_width = _size(config, "shared_expert_intermediate_size", default=0)
    shared_width += _size(config, "n_shared_experts", default=0) * mlp_width
    positions = _size(config, *POSITION_KEYS, default=0)
    experts_per_token = _size(config, "num_experts_per_tok", default=2) if experts else 1

    gated = family not in _FAMILIES_WITH_UNGATED_MLP and "bert" not in family
    tied = bool(config.get("tie_word_embeddings", family in _FAMILIES_TIED_BY_DEFAULT))
    attention = _attention_linears(family, hidden, query_width, key_width)
    mlp = _mlp_linears(family, hidden, mlp_width, gated)

    per_layer = _weight_count(attention) + max(experts, 1) * _weight_count(mlp)
    per_layer += experts * hidden  # the router
    per_layer += 3 * shared_width * hidden  # the shared experts' gate, up and down projections
    if family == "gpt2":
        # Two LayerNorms with biases (4 x hidden), and the linears' biases (5 x hidden + the MLP's width).
        per_layer += 9 * hidden + mlp_width
        outside_layers = (2 + positions) * hidden  # the last LayerNorm, and the position embedding
    else:
        per_layer += 2 * hidden  # two RMSNorms
        outside_layers = hidden  # the last RMSNorm
    if family == "qwen2":
        per_layer += query_width + 2 * key_width  # the biases of the queries, keys and values
    if family == "qwen3":
        per_layer += 2 * head_width  # the norms of the queries and keys
    outside_layers += vocabulary * hidden * (1 if tied else 2)  # the embedding and the output head

    extra_norm_width = 0
    if family in _FAMILIES_WITH_QK_NORM:
        extra_norm_width += query_width + key_width
    if family in _FAMILIES_WITH_OUTPUT_NORMS:
        extra_norm_width += 2 * hidden
    activation = config.get("activation_function", "gelu_new" if family == "gpt2" else "")
    layer_linears = attention if experts else attention + mlp
    return Shape(
        hidden=hidden,
        layers=layers,
        heads=heads,
        query_width=query_width,
        key_width=key_width,
        mlp_width=mlp_width * experts_per_token + shared_width,
        extra_norm_width=extra_norm_width,
        gated=gated,
        slow_gelu=activation == "gelu_new",
        vocabulary=vocabulary,
        positions=positions or None,
        tied=tied,
        parameters=layers * per_layer + outside_layers,
        linears=tuple(layer_linears) * layers,
        exact=_is_counted_exactly(family, config),
    )


def hidden_size_of(project: Project, model: str | None = None) -> Callable[[], int | None]:
    """Return a function that gives the model's hidden size, or None if that cannot be read.

    DeepSpeed bucket sizes that are set to "auto" follow from it. It is lazy because the config may have to be
    downloaded, and most projects have no such value.
    """

    @cache
    def hidden_size() -> int | None:
        with suppress(WorkbenchError, ValueError):
            return shape_from(model_config(project, model or locate_model(project))).hidden
        return None

    return hidden_size
