"""Gives the first opinion on whether a model's micro-batches are packed or padded.

Packing lays examples end to end, each with its own attention and positions. It is tried for any decoder that
is not known to be unfit, and the self-check then compares it with the model's own forward pass.
"""

from typing import Any

from workbench.config.schema import Train

_UNFIT = {
    "its attention cannot be told where an example ends": """
        bloom cpmant falcon git gpt_neo gpt_neox_japanese mpt mvp nemotron openai-gpt prophetnet reformer
        stablelm trocr xglm xlnet""",
    "its positions cannot begin again at each example": """
        bart bigbird_pegasus blenderbot blenderbot-small kosmos-2.5 marian mbart pegasus plbart""",
    "its recurrent layers cannot be told where an example ends": "falcon_mamba jamba mamba rwkv xlstm zaya",
    "its attention adds a bias for each pair of tokens": "doge inkling_text inkling2_text inkling2_loop_text",
    "its vision tower cannot load with packed attention": "deepseek_ocr2 deepseek_vl_hybrid unlimited_ocr",
}
_WHY_UNFIT = {family: reason for reason, families in _UNFIT.items() for family in families.split()}
_GENERATING_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")

FAMILIES = {
    "gemma", "gpt2", "gpt_neox", "llama", "mistral", "olmo2", "phi", "phi3", "qwen2", "qwen3", "smollm3",
}  # fmt: skip
"""The values of `model_type` that the first release packed."""

_DEFAULT_WINDOW = 4096  # what transformers assumes for those of them that have a window


def _why_turned_off(train: Train) -> str | None:
    if not train.packing:
        return "train.packing is false"
    return "train.attention is eager" if train.attention == "eager" else None


def _is_decoder(config: dict[str, Any]) -> bool:
    """A classifier's class does not say so, but encoders have neither shared key heads nor a text model."""
    classes = config.get("architectures") or []
    generates = not classes or any(name.endswith(_GENERATING_CLASSES) for name in classes)
    return (
        generates
        or config.get("model_type") in FAMILIES
        or bool({"num_key_value_heads", "text_config"} & config.keys())
    )


def why_padded(config: dict[str, Any], train: Train, block_size: int) -> str | None:
    """Return why a model with this config.json has to be padded, or None if packing is to be tried.

    The answer is the same at any `block_size`.
    """
    if reason := _why_turned_off(train):
        return reason
    for part in (config, config.get("text_config") or {}):
        if part.get("model_type") in _WHY_UNFIT:
            return _WHY_UNFIT[part["model_type"]]
        # An indexer keeps every key of a short example, so the self-check could not see it go wrong.
        if any(key.startswith(("index_", "indexer_")) and value for key, value in part.items()):
            return "its attention picks keys with an indexer"
    return None if _is_decoder(config) else "it is not known to be a decoder"


def _sliding_window(config: dict[str, Any]) -> int | None:
    """Return how many tokens back the model attends, or None if there is no limit."""
    family = config["model_type"]
    if family in ("qwen2", "qwen3", "smollm3") and not config.get("use_sliding_window"):
        return None
    if family in ("mistral", "qwen2", "qwen3", "smollm3"):
        return config.get("sliding_window", _DEFAULT_WINDOW)
    return config.get("sliding_window")


def why_first_release_padded(config: dict[str, Any], train: Train, block_size: int) -> str | None:
    """Return what `why_padded` did in the first release, whose runs do not record the path that they took."""
    if reason := _why_turned_off(train):
        return reason
    if config.get("model_type") not in FAMILIES:
        return f"packing is not known to be exact for {config.get('model_type')} models"
    window = _sliding_window(config)
    if window and window < block_size:
        return f"the model attends within a window of {window:,} tokens, less than the block size"
    return None
