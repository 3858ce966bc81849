"""Decides whether a model's micro-batches are packed or padded.

Packing lays examples end to end, each with its own attention and positions, and applies the output head only
to the tokens in the loss mask. It is used only where the result is that of the model's own forward pass.
"""

from typing import Any

from workbench.config.schema import Train

FAMILIES = {
    "gemma", "gpt2", "gpt_neox", "llama", "mistral", "olmo2", "phi", "phi3", "qwen2", "qwen3", "smollm3",
}  # fmt: skip
"""The values of `model_type` that can be packed, each of which has a test. In these, tokens interact only
through causal attention, and the logits are the head's output with no scaling or capping."""

_DEFAULT_WINDOW = 4096  # what transformers assumes for the families below


def _sliding_window(config: dict[str, Any]) -> int | None:
    """Return how many tokens back the model attends, or None if there is no limit."""
    family = config["model_type"]
    if family in ("qwen2", "qwen3", "smollm3") and not config.get("use_sliding_window"):
        return None
    if family in ("mistral", "qwen2", "qwen3", "smollm3"):
        return config.get("sliding_window", _DEFAULT_WINDOW)
    return config.get("sliding_window")


def why_padded(config: dict[str, Any], train: Train, block_size: int) -> str | None:
    """Return why a model with this config.json has to be padded, or None if packing is to be tried."""
    return why_first_release_padded(config, train, block_size)


def why_first_release_padded(config: dict[str, Any], train: Train, block_size: int) -> str | None:
    """Return what `why_padded` did in the first release, whose runs do not record the path that they took."""
    if not train.packing:
        return "train.packing is false"
    if train.attention == "eager":
        return "train.attention is eager"
    if config.get("model_type") not in FAMILIES:
        return f"packing is not known to be exact for {config.get('model_type')} models"
    window = _sliding_window(config)
    if window and window < block_size:
        return f"the model attends within a window of {window:,} tokens, less than the block size"
    return None
