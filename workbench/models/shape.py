"""A model's sizes, from its config.json alone."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from workbench.config.project import Project
from workbench.errors import WorkbenchError
from workbench.models.config import model_config
from workbench.models.locate import locate_model

# Families whose parameters are counted exactly here, if the config leaves none of these keys to a default.
_LLAMA = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "vocab_size")
_EXACT = {
    "gpt2": ("n_embd", "n_layer", "n_positions", "vocab_size"),
    "llama": (*_LLAMA, "intermediate_size"),
    "mistral": (*_LLAMA, "intermediate_size"),
    "qwen2": (*_LLAMA, "intermediate_size"),
    "qwen3": (*_LLAMA, "intermediate_size", "head_dim"),
    "mixtral": (*_LLAMA, "intermediate_size", "num_local_experts"),
}
_UNGATED = (
    "gpt2", "gpt_neo", "gpt_neox", "gptj", "gpt_bigcode", "opt", "bloom", "falcon", "phi", "starcoder2",
)  # fmt: skip
_NORM_QUERIES = ("qwen3", "qwen3_moe", "olmo2", "gemma3", "gemma3_text")
_NORM_OUTPUTS = ("gemma2", "gemma3", "gemma3_text")
_TIED = ("gpt2", "gpt_neo", "gpt_bigcode", "opt", "bloom", "gemma", "gemma2", "gemma3_text")


class Linear(NamedTuple):
    """A matrix that LoRA can adapt and 4 bits can hold."""

    name: str
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Shape:
    hidden: int
    layers: int
    heads: int
    query_width: int
    key_width: int
    """Of the keys, and again of the values."""
    inner: int
    """The width of the MLP, over the experts that one token visits."""
    more_normed: int
    """The width of a layer's norms beyond the usual two."""
    gated: bool
    slow_gelu: bool
    """GPT-2's GELU is a chain of operations, each of which keeps its input."""
    vocabulary: int
    positions: int | None
    tied: bool
    parameters: int
    linears: tuple[Linear, ...]
    exact: bool
    """Whether `parameters` and `linears` are. Otherwise they are those of a Llama of these sizes."""

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def without_head(self) -> int:
        return self.parameters - (0 if self.tied else self.embedding)


def shape_from(config: dict[str, Any]) -> Shape:
    """Raises ValueError if the config does not give a transformer's sizes."""
    family, inner_config = config.get("model_type"), config.get("text_config")
    config = config | inner_config if isinstance(inner_config, dict) else config

    def size(*names: str, default: int | None = None) -> int:
        value = next((config[name] for name in names if config.get(name)), default)
        value = max(value) if isinstance(value, list) else value
        if type(value) is not int or not 0 <= value < 10**8:
            raise ValueError(f"its config.json gives no usable {names[0]}")
        return value

    hidden = size("hidden_size", "n_embd", "d_model", "dim", "n_embed")
    layers = min(size("num_hidden_layers", "n_layer", "num_layers", "n_layers"), 10_000)
    heads = size("num_attention_heads", "n_head", "num_heads", "n_heads", default=1)
    head, vocabulary = size("head_dim", default=hidden // heads), size("vocab_size")
    query, key = heads * head, size("num_key_value_heads", default=heads) * head
    experts = size("num_local_experts", "num_experts", "n_routed_experts", default=0)
    widths = ("intermediate_size", "n_inner", "ffn_dim", "hidden_dim")
    inner = size(*(("moe_intermediate_size",) if experts else ()), *widths, default=4 * hidden)
    shared = size("shared_expert_intermediate_size", default=0)
    shared += size("n_shared_experts", default=0) * inner
    gated = family not in _UNGATED and "bert" not in str(family)
    tied = bool(config.get("tie_word_embeddings", family in _TIED))
    positions = size("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", default=0)

    if family == "gpt2":
        attention = [("attn.c_attn", hidden, 3 * hidden), ("attn.c_proj", hidden, hidden)]
        mlp = [("mlp.c_fc", hidden, inner), ("mlp.c_proj", inner, hidden)]
        small, outside = 9 * hidden + inner, (2 + positions) * hidden
    else:
        widths_of = {"q_proj": query, "k_proj": key, "v_proj": key}
        attention = [(f"self_attn.{name}", hidden, width) for name, width in widths_of.items()]
        attention += [("self_attn.o_proj", query, hidden)]
        mlp = [("mlp.gate_proj", hidden, inner)] * gated
        mlp += [("mlp.up_proj", hidden, inner), ("mlp.down_proj", inner, hidden)]
        small, outside = 2 * hidden + (2 * head if family == "qwen3" else 0), hidden
        small += query + 2 * key if family == "qwen2" else 0
    per_layer = small + sum(inputs * outputs for _, inputs, outputs in attention + mlp * max(experts, 1))
    per_layer += (experts + 3 * shared) * hidden
    unusual = ("attention_bias", "mlp_bias", "add_cross_attention")
    return Shape(
        hidden=hidden,
        layers=layers,
        heads=heads,
        query_width=query,
        key_width=key,
        inner=inner * (size("num_experts_per_tok", default=2) if experts else 1) + shared,
        more_normed=(query + key) * (family in _NORM_QUERIES) + 2 * hidden * (family in _NORM_OUTPUTS),
        gated=gated,
        slow_gelu=config.get("activation_function", "gelu_new" if family == "gpt2" else "") == "gelu_new",
        vocabulary=vocabulary,
        positions=positions or None,
        tied=tied,
        parameters=layers * per_layer + outside + vocabulary * hidden * (1 if tied else 2),
        linears=tuple(Linear(*linear) for linear in attention + ([] if experts else mlp)) * layers,
        exact=all(config.get(name) for name in _EXACT.get(str(family), ("",)))
        and not any(map(config.get, unusual)),
    )


def hidden_size_of(project: Project, model: str | None = None) -> Callable[[], int | None]:
    """For Hugging Face's "auto" bucket sizes, which stay wb's own if the model cannot say."""

    @cache
    def hidden_size() -> int | None:
        with suppress(WorkbenchError, ValueError):
            return shape_from(model_config(project, model or locate_model(project))).hidden
        return None

    return hidden_size
