"""Loads a model together with its LoRA adapter: merged into one plain model, or kept apart to be trained."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch

from workbench.config.schema import Settings
from workbench.models.adapters import adapter_config
from workbench.models.experts import lora_in_effect
from workbench.models.quantization import can_unpack, stored_format
from workbench.nn import lora, tokens
from workbench.nn.loading import LoadAs, attention_for, load_base, read_config, torch_dtype
from workbench.nn.merging import lossless_dtype
from workbench.nn.quantized import join_experts


def load_model(
    name: str, dtype: str, head: LoadAs = "lm", dropout: float | None = None, **options: Any
) -> Any:
    """Load a plain transformers model. An adapter is merged into its base in fp32, and then rounded once.

    If the base cannot be unpacked, as in GPTQ, the adapter's layers stay beside the base's instead. That is
    an error with the option `unpack`, which asks for ordinary weights.
    """
    if not adapter_config(name):
        return join_experts(load_base(name, dtype, head, dropout, **options))
    if not can_unpack(stored_format(read_config(name).to_dict())):
        base = load_base(name, dtype, head, dropout, **options)
        return lora.with_saved_adapter(base, name).get_base_model().eval()
    base_dtype = "fp32" if dtype == "fp32" else lossless_dtype(name)
    base = load_base(name, base_dtype, head, dropout, **options | {"unpack": True})
    wrapped = lora.with_saved_adapter(base, name, in_fp32=True)
    model = join_experts(lora.merged(wrapped, name, torch_dtype(dtype)))
    model.config.dtype = torch_dtype(dtype)
    return model.requires_grad_().eval()


def load_for_run(
    name: str,
    dtype: str,
    head: LoadAs,
    settings: Settings,
    is_packed: bool,
    has_adapter: bool,
    sharding: AbstractContextManager[None] | None = None,
    checkpoint: Path | None = None,
    **options: Any,
) -> Any:
    """Load a model as a run with these settings holds it: with its dropout, attention and seed.

    With `has_adapter`, the result is a PEFT model whose adapter is trainable. `sharding` is a context in
    which from_pretrained shards the weights as it builds them. `checkpoint` is the one that the run
    resumes from.
    """
    sharding = sharding or nullcontext()
    # With dropout, the policy would differ from its reference before it has learnt anything.
    options["dropout"] = 0.0 if settings.spec.has_reference else settings.train.dropout
    if is_packed or head != "classifier":  # train.attention is chosen for the policy, not for a classifier
        options["attn_implementation"] = attention_for(settings.train, is_packed)
    torch.manual_seed(settings.seed)
    is_saved_adapter = bool(adapter_config(name))
    # Merging needs the weights unsharded.
    with nullcontext() if is_saved_adapter and not has_adapter else sharding:
        model = (load_base if has_adapter else load_model)(name, dtype, head, **options)
    # A classifier reads text through its own tokenizer, and a saved adapter brings its own rows.
    keeps_tokens = head == "classifier" or (has_adapter and is_saved_adapter)
    token_ids = [] if keeps_tokens else tokens.add_rows(model, name, settings.data.add_tokens)
    if not has_adapter:
        return model
    torch.manual_seed(settings.seed)  # so that a new adapter does not depend on how the base was built
    has_reference = settings.spec.has_reference
    adapter = lora_in_effect(settings)
    if is_saved_adapter:
        return lora.with_saved_adapter(model, name, has_reference and head == "lm", adapter.dropout)
    return lora.with_new_adapter(model, adapter, token_ids, checkpoint)
