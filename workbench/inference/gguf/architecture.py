"""Describes a transformers model to llama.cpp: its sizes, its RoPE, and the name and layout of each tensor.

llama.cpp builds a model from the name of its architecture and a few numbers, and ignores whatever else a
config may say. So a config that asks for something which that architecture does not compute is refused.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import numpy as np

from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.inference.gguf.quantization import FILE_NAME

ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "smollm3": "smollm3",
    "gemma3": "gemma3",
    "gemma3_text": "gemma3",
}
"""By transformers' `model_type`, llama.cpp's name for the architecture. SmolLM 2 is a Llama."""
FAMILIES = "Llama, Mistral, Qwen 2 and 3, SmolLM 2 and 3, and Gemma 3"
USE_CONVERTER = "Give --llama-cpp DIR to use the converter of a llama.cpp checkout, or use --format hf."
EMBEDDING = "token_embd.weight"
OUTPUT = "output.weight"

Metadata = dict[str, Any]
"""Keys of a GGUF file, with their values."""


@dataclass(frozen=True)
class TensorSpec:
    """A tensor that llama.cpp expects."""

    name: str
    source: str
    """Its name in transformers, without the text model's prefix."""
    shape: tuple[int, ...]
    transform: Callable[[np.ndarray], np.ndarray] | None = None
    """Turns transformers' values into llama.cpp's. It is given the rows of whole attention heads."""


@dataclass
class Architecture:
    """All that a GGUF file says about a model, besides its vocabulary and the values of its weights."""

    name: str
    head_size: int
    is_tied: bool
    metadata: Metadata = field(default_factory=dict)
    """Its keys lack their prefix, which is `name`."""
    tensors: list[TensorSpec] = field(default_factory=list)
    """All but the embedding and the output layer, which have more rows if training added tokens."""
    rope_divisors: np.ndarray | None = None
    """What Llama 3's scaling divides each rotary frequency by."""
    findings: list[Finding] = field(default_factory=list)

    @property
    def context_length(self) -> int:
        """How many positions llama.cpp is told that the model has."""
        return int(self.metadata["context_length"])


def interleave_halves(rows: np.ndarray, head_size: int) -> np.ndarray:
    """Reorder each head's rows of a query or key projection.

    transformers rotates row i together with row i + head_size / 2. For Llama, llama.cpp rotates neighbours.
    """
    halves = rows.reshape(-1, 2, head_size // 2, *rows.shape[1:])
    return halves.swapaxes(1, 2).reshape(rows.shape)


def _gemma_norm(weight: np.ndarray, scale: float = 1.0) -> np.ndarray:
    """transformers multiplies by 1 + w, and llama.cpp by w."""
    return (1 + weight) * np.float32(scale)


def llama3_rope_divisors(rope: dict[str, Any], head_size: int) -> np.ndarray:
    """Return what each rotary frequency is divided by under Llama 3's scaling.

    A frequency that turns more than `high_freq_factor` times in the original context is kept, and one that
    turns fewer than `low_freq_factor` times is divided by `factor`. Those between are interpolated.
    """
    frequencies = rope["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)


def _refuse(what: str) -> NoReturn:
    message = f"its config.json asks for {what}, which wb cannot write as GGUF"
    raise WorkbenchError(message, where="--format gguf", fix=USE_CONVERTER)


def _add_rope(model: Architecture, rope: dict[str, Any]) -> None:
    kind = rope.get("rope_type", "default")
    if rope.get("partial_rotary_factor", 1) != 1:
        _refuse("a partial_rotary_factor")
    model.metadata["rope.freq_base"] = float(rope["rope_theta"])
    if kind in ("default", "dynamic"):  # dynamic scaling changes nothing within the model's context
        return
    if kind == "llama3" and model.name == "llama":
        model.rope_divisors = llama3_rope_divisors(rope, model.head_size)
        return
    if kind != "linear" and (kind != "yarn" or model.name == "gemma3"):
        _refuse(f"RoPE scaling of type {kind}")
    model.metadata["rope.scaling.type"] = kind
    model.metadata["rope.scaling.factor"] = float(rope["factor"])
    if kind == "yarn":
        usual = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}
        for key, value in usual.items():
            if rope.get(key) not in (None, value):
                _refuse(f"YaRN with {key} {rope[key]}")
        model.metadata["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]


def _add_gemma_attention(model: Architecture, config: Any) -> None:
    """Gemma 3's layers attend to a window, except every sixth or so. The two kinds each have their RoPE."""
    for key in ("attn_logit_softcapping", "use_bidirectional_attention"):
        if getattr(config, key, None):
            _refuse(key)
    is_global = [kind == "full_attention" for kind in config.layer_types]
    period = is_global.index(True) + 1 if any(is_global) else max(6, len(is_global) + 1)
    if is_global != [(layer + 1) % period == 0 for layer in range(len(is_global))]:
        _refuse("layer_types that do not repeat")
    local_rope = config.rope_parameters["sliding_attention"]
    if local_rope.get("rope_type", "default") != "default":
        _refuse("RoPE scaling in the layers with a sliding window")
    _add_rope(model, config.rope_parameters["full_attention"])
    model.metadata["rope.freq_base_swa"] = float(local_rope["rope_theta"])
    model.metadata["rope.local.freq_base"] = model.metadata["rope.freq_base_swa"]  # Ollama's name for it
    model.metadata["attention.sliding_window"] = config.sliding_window
    if period != 6:  # which is what llama.cpp and Ollama assume
        model.metadata["attention.sliding_window_pattern"] = period


def _limit_to_window(model: Architecture, config: Any) -> None:
    """Only for Gemma does llama.cpp slide a window. Others are the same model up to the window's length."""
    window = getattr(config, "sliding_window", None)
    if config.model_type == "llama" or not window or window >= model.context_length:
        return
    if config.model_type == "mistral" or "sliding_attention" in config.layer_types:
        model.metadata["context_length"] = window
        message = f"llama.cpp has no sliding window for this family, so the context is {window:,} tokens"
        model.findings.append(Finding("note", FILE_NAME, message))


def _gemma_query_scale(config: Any) -> float:
    """Return the factor on the queries that makes llama.cpp's attention scale the config's.

    llama.cpp reads no scale. It takes a model of 62 layers for Gemma 3 27B, and any other for a smaller one.
    """
    assumed = config.head_dim
    if config.num_hidden_layers == 62:
        assumed = config.hidden_size // config.num_attention_heads
    return math.sqrt(assumed / config.query_pre_attn_scalar)


def _layer_tensors(model: Architecture, config: Any) -> list[TensorSpec]:
    """List one layer's tensors, without the layer's prefix in their names."""
    hidden, inner, head = config.hidden_size, config.intermediate_size, model.head_size
    queries, keys = config.num_attention_heads * head, config.num_key_value_heads * head
    rotate = partial(interleave_halves, head_size=head) if model.name in ("llama", "smollm3") else None
    has_bias = config.model_type == "llama" and config.attention_bias
    has_qkv_bias = has_bias or config.model_type == "qwen2"
    has_mlp_bias = config.model_type == "llama" and config.mlp_bias
    tensors = []
    for name, source, shape, transform, with_bias in (
        ("attn_q", "self_attn.q_proj", (queries, hidden), rotate, has_qkv_bias),
        ("attn_k", "self_attn.k_proj", (keys, hidden), rotate, has_qkv_bias),
        ("attn_v", "self_attn.v_proj", (keys, hidden), None, has_qkv_bias),
        ("attn_output", "self_attn.o_proj", (hidden, queries), None, has_bias),
        ("ffn_gate", "mlp.gate_proj", (inner, hidden), None, has_mlp_bias),
        ("ffn_up", "mlp.up_proj", (inner, hidden), None, has_mlp_bias),
        ("ffn_down", "mlp.down_proj", (hidden, inner), None, has_mlp_bias),
    ):
        tensors.append(TensorSpec(f"{name}.weight", f"{source}.weight", shape, transform))
        if with_bias:
            tensors.append(TensorSpec(f"{name}.bias", f"{source}.bias", shape[:1], transform))

    def add_norm(name: str, source: str, size: int, gemma_scale: float = 1.0) -> None:
        transform = partial(_gemma_norm, scale=gemma_scale) if model.name == "gemma3" else None
        tensors.append(TensorSpec(f"{name}.weight", f"{source}.weight", (size,), transform))

    add_norm("attn_norm", "input_layernorm", hidden)
    if model.name == "gemma3":
        add_norm("attn_q_norm", "self_attn.q_norm", head, _gemma_query_scale(config))
        add_norm("attn_k_norm", "self_attn.k_norm", head)
        add_norm("post_attention_norm", "post_attention_layernorm", hidden)
        add_norm("ffn_norm", "pre_feedforward_layernorm", hidden)
        add_norm("post_ffw_norm", "post_feedforward_layernorm", hidden)
    else:
        add_norm("ffn_norm", "post_attention_layernorm", hidden)
    if model.name == "qwen3":
        add_norm("attn_q_norm", "self_attn.q_norm", head)
        add_norm("attn_k_norm", "self_attn.k_norm", head)
    return tensors


def _refuse_variants(model: Architecture, config: Any) -> None:
    """Raise if the config changes something that is fixed in llama.cpp's code for the architecture."""
    if model.name == "gemma3":
        activation, expected = config.hidden_activation, "gelu_pytorch_tanh"
    else:
        activation, expected = config.hidden_act, "silu"
    if activation != expected:
        _refuse(f"the activation {activation}")
    if model.name in ("qwen3", "smollm3", "gemma3"):
        for key in ("attention_bias", "mlp_bias"):
            if getattr(config, key, False):
                _refuse(key)
    if model.name == "qwen2" and model.head_size * config.num_attention_heads != config.hidden_size:
        _refuse(f"a head_dim of {model.head_size}")
    if model.name == "smollm3":
        layers = range(config.num_hidden_layers)
        if any(bool(config.no_rope_layers[layer]) != (layer % 4 != 3) for layer in layers):
            _refuse("no_rope_layers other than every fourth")


def describe(whole_config: Any) -> Architecture:
    """Describe the model of a transformers config, or raise if llama.cpp would compute another one."""
    if whole_config.model_type not in ARCHITECTURES:
        message = f"wb writes GGUF for {FAMILIES}, and this model is a {whole_config.model_type}"
        raise WorkbenchError(message, where="--format gguf", fix=USE_CONVERTER)
    config = whole_config.get_text_config()
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    model = Architecture(ARCHITECTURES[whole_config.model_type], head_size, whole_config.tie_word_embeddings)
    _refuse_variants(model, config)
    model.metadata = {
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "rope.dimension_count": head_size,
    }
    if model.name == "gemma3":
        _add_gemma_attention(model, config)
    else:
        _add_rope(model, config.rope_parameters)
        _limit_to_window(model, config)
    # Gemma's multimodal class has this key too, but transformers does not apply it there.
    if whole_config.model_type == "gemma3_text" and config.final_logit_softcapping:
        model.metadata["final_logit_softcapping"] = float(config.final_logit_softcapping)
    if whole_config.model_type == "gemma3":
        model.findings.append(Finding("note", FILE_NAME, "holds the text model alone, so it reads no images"))

    for layer in range(config.num_hidden_layers):
        for tensor in _layer_tensors(model, config):
            name, source = f"blk.{layer}.{tensor.name}", f"layers.{layer}.{tensor.source}"
            model.tensors.append(TensorSpec(name, source, tensor.shape, tensor.transform))
    transform = _gemma_norm if model.name == "gemma3" else None
    model.tensors.append(TensorSpec("output_norm.weight", "norm.weight", (config.hidden_size,), transform))
    return model
