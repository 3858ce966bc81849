"""Whether a model's examples can be laid end to end, with its head applied apart, for the same result."""

from typing import Any

from workbench.config.schema import Train

# In these, tokens meet only in causal attention and the logits are the head's output. Each has a test.
FAMILIES = {
    "gemma", "gpt2", "gpt_neox", "llama", "mistral", "olmo2", "phi", "phi3", "qwen2", "qwen3", "smollm3",
}  # fmt: skip


def _window(config: dict[str, Any]) -> int | None:
    if config["model_type"] == "mistral":
        return config.get("sliding_window", 4096)
    is_optional = config["model_type"] in ("qwen2", "qwen3", "smollm3")
    if is_optional and not config.get("use_sliding_window"):
        return None
    return config.get("sliding_window", 4096 if is_optional else None)


def why_padded(config: dict[str, Any], train: Train, block_size: int) -> str | None:
    """From the model's config.json. None if it takes the fast path."""
    if not train.packing:
        return "train.packing is false"
    if train.attention == "eager":
        return "train.attention is eager"
    if config.get("model_type") not in FAMILIES:
        return f"packing is not known to be exact for {config.get('model_type')} models"
    if (window := _window(config)) and window < block_size:
        return f"the model attends within a window of {window:,} tokens, less than the block size"
    return None
