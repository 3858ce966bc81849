"""Puts LoRA adapters on a transformers model, through peft.

A LoRA layer computes W x + (alpha / rank) B A x, and trains only the thin matrices A and B (Hu et al. 2021,
arXiv:2106.09685). peft is imported inside the functions, since a run without an adapter should not wait
for it.
"""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from workbench.config.schema import Lora
from workbench.errors import WorkbenchError, nearest

# The names of the adapters inside a PEFT model.
TRAINED_ADAPTER = "default"
_REFERENCE_ADAPTER = "reference"


def adaptable_layers(model: Any) -> dict[str, Any]:
    """Return, by name, the linear layers that can take an adapter.

    The head is not among them. It often shares its matrix with the embeddings, so merging an adapter into
    it would change those too.
    """
    head = model.get_output_embeddings() or getattr(model, "score", None)
    return {
        name: layer
        for name, layer in model.named_modules()
        if layer is not head and isinstance(layer, torch.nn.Linear | Conv1D)
    }


def _wrap(model: Any, config: Any) -> Any:
    import peft

    is_classifier = model.get_output_embeddings() is None
    config.task_type = "SEQ_CLS" if is_classifier else "CAUSAL_LM"  # SEQ_CLS also trains and saves `score`
    config.inference_mode = False
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about GPT-2's transposed weights
        return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


def with_new_adapter(model: Any, settings: Lora) -> Any:
    """Wrap `model` in a PEFT model with an untrained adapter. Refuse a target that matches no layer."""
    import peft

    layers = adaptable_layers(model)
    for target in settings.targets:  # peft itself complains only if none of them matches
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            names = sorted({name.rpartition(".")[2] for name in layers})
            match = nearest(target, names)
            fix = f"Did you mean {match}?" if match else f"This model has {', '.join(names)}."
            raise WorkbenchError(f"{target!r} matches no layer to adapt", where="lora.targets", fix=fix)
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        target_modules=settings.targets or "all-linear",
    )
    return _wrap(model, config)


def with_saved_adapter(model: Any, folder: str, keep_reference: bool = False) -> Any:
    """Wrap `model` in a PEFT model with the adapter from `folder`, ready to be trained further.

    `model` may have a scoring head though the adapter was trained without one. With `keep_reference`, a
    frozen copy of the adapter is added, for `as_reference`.
    """
    import peft

    config = peft.PeftConfig.from_pretrained(folder)
    config.lora_dropout = 0.0
    saved = peft.load_peft_weights(folder, device="cpu")
    saved_with_head = config.task_type == "SEQ_CLS"
    wrapped = _wrap(model, config)
    initial = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
    not_saved = {name: weight for name, weight in initial.items() if name not in saved}
    missing = [name for name in not_saved if saved_with_head or ".score." not in name]
    if missing:
        message = f"{len(missing)} of the adapter's weights are missing, such as {missing[0]}"
        raise WorkbenchError(message, where=folder, fix="Restore it from a copy.")
    _set_weights(wrapped, saved | not_saved, TRAINED_ADAPTER)
    if keep_reference:
        frozen = copy.copy(config)
        # Initializations such as PiSSA subtract the adapter from the base, which must happen only once.
        frozen.init_lora_weights = False
        wrapped.add_adapter(_REFERENCE_ADAPTER, frozen, autocast_adapter_dtype=False)
        _set_weights(wrapped, saved, _REFERENCE_ADAPTER)
        wrapped.set_adapter(TRAINED_ADAPTER)
    return wrapped


def _set_weights(wrapped: Any, weights: dict[str, torch.Tensor], adapter: str) -> None:
    import peft

    sharded = [weight for weight in wrapped.parameters() if weight.requires_grad and hasattr(weight, "ds_id")]
    if not sharded:
        peft.set_peft_model_state_dict(wrapped, weights, adapter)
        return
    import deepspeed

    with deepspeed.zero.GatheredParameters(sharded, modifier_rank=0):
        peft.set_peft_model_state_dict(wrapped, weights, adapter)


@contextmanager
def as_reference(wrapped: Any) -> Iterator[None]:
    """Within this context, the PEFT model computes what it did before step 1.

    That is the base alone if the run began with a new adapter, and otherwise the base with the frozen copy
    of the adapter that it began with.
    """
    if _REFERENCE_ADAPTER not in wrapped.peft_config:
        with wrapped.disable_adapter():
            yield
        return
    wrapped.set_adapter(_REFERENCE_ADAPTER, inference_mode=True)
    try:
        yield
    finally:
        wrapped.set_adapter(TRAINED_ADAPTER)
