"""Low-rank adapters, through peft."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import peft
import torch

from workbench.config.schema import Lora
from workbench.errors import WorkbenchError, nearest
from workbench.nn.loading import adaptable_layers

_TRAINED, _REFERENCE = "default", "reference"


def _wrap(model: Any, config: Any) -> Any:
    is_scorer = model.get_output_embeddings() is None
    config.task_type = "SEQ_CLS" if is_scorer else "CAUSAL_LM"  # which also trains and saves `score`
    config.inference_mode = False
    # It warns that GPT-2's weights are transposed.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


def with_new_adapter(model: Any, settings: Lora) -> Any:
    layers = adaptable_layers(model)
    for target in settings.targets:  # peft is content if any one of them matches
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            names = sorted({name.rpartition(".")[2] for name in layers})
            match = nearest(target, names)
            fix = f"Did you mean {match}?" if match else f"This model has {', '.join(names)}."
            raise WorkbenchError(f"{target!r} matches no layer to adapt", where="lora.targets", fix=fix)
    alpha, targets = settings.alpha or 2 * settings.rank, settings.targets or "all-linear"
    return _wrap(model, peft.LoraConfig(r=settings.rank, lora_alpha=alpha, target_modules=targets))


def with_saved_adapter(model: Any, folder: str, keep_reference: bool = False) -> Any:
    """Trainable, under whichever head `model` has. The reference is a second adapter, frozen."""
    config, weights = peft.PeftConfig.from_pretrained(folder), peft.load_peft_weights(folder, device="cpu")
    config.lora_dropout, has_head = 0.0, config.task_type == "SEQ_CLS"
    wrapped = _wrap(model, config)
    own = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
    if missing := [name for name in own if name not in weights and (has_head or ".score." not in name)]:
        message = f"{len(missing)} of the adapter's weights are missing, such as {missing[0]}"
        raise WorkbenchError(message, where=folder, fix="Restore it from a copy.")
    new_head = {name: weight for name, weight in own.items() if name not in weights}
    _fill(wrapped, weights | new_head, _TRAINED)
    if keep_reference:
        plain = copy.copy(config)
        plain.init_lora_weights = False  # PiSSA and its kin would take their share out of the base again
        wrapped.add_adapter(_REFERENCE, plain, autocast_adapter_dtype=False)
        _fill(wrapped, weights, _REFERENCE)
        wrapped.set_adapter(_TRAINED)
    return wrapped


def _fill(wrapped: Any, weights: dict[str, torch.Tensor], adapter: str) -> None:
    sharded = [weight for weight in wrapped.parameters() if weight.requires_grad and hasattr(weight, "ds_id")]
    if not sharded:
        peft.set_peft_model_state_dict(wrapped, weights, adapter)
        return
    import deepspeed

    with deepspeed.zero.GatheredParameters(sharded, modifier_rank=0):
        peft.set_peft_model_state_dict(wrapped, weights, adapter)


@contextmanager
def as_it_started(wrapped: Any) -> Iterator[None]:
    """Switching every adapter off would give the base, even where the run began from a trained adapter."""
    if _REFERENCE not in wrapped.peft_config:
        with wrapped.disable_adapter():
            yield
        return
    wrapped.set_adapter(_REFERENCE, inference_mode=True)
    try:
        yield
    finally:
        wrapped.set_adapter(_TRAINED)
