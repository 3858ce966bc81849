"""Loading a Hugging Face model or a PEFT adapter. Nothing here needs DeepSpeed."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from workbench.config.schema import Settings, Train
from workbench.dtypes import DTYPES
from workbench.errors import WorkbenchError
from workbench.models.adapters import adapter_config, base_of
from workbench.nn.attention import PACKED

Head = Literal["lm", "score", "classifier"]
"""score: one number from a decoder, with a new head if it has none. classifier: as it was trained."""


def torch_dtype(dtype: str) -> torch.dtype:
    return getattr(torch, DTYPES[dtype].torch_name)


def read_config(name: str) -> Any:
    return transformers.AutoConfig.from_pretrained(base_of(name), trust_remote_code=False)


def dropout_rates(config: Any) -> Iterator[tuple[Any, str, float]]:
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from dropout_rates(value)
        elif re.search("dropout|pdrop", name) and type(value) in (int, float):
            yield config, name, value


def is_causal(config: Any) -> bool:
    # transformers loads BERT and its kin as "causal" models, in which every token sees the answer.
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    sees_ahead = config.is_encoder_decoder or (is_masked and not getattr(config, "is_decoder", False))
    return not sees_ahead and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def attention_for(train: Train, is_packed: bool) -> str | None:
    """As `attn_implementation`."""
    return PACKED if is_packed else None if train.attention == "auto" else train.attention


def adaptable_layers(model: Any) -> dict[str, Any]:
    """Not the head: it and the embeddings are often one matrix, into which two adapters cannot be merged."""
    head = model.get_output_embeddings() or getattr(model, "score", None)
    return {
        name: layer
        for name, layer in model.named_modules()
        if layer is not head and isinstance(layer, torch.nn.Linear | Conv1D)
    }


def _refuse_unfit(config: Any, name: str, head: Head) -> None:
    if head != "classifier" and not is_causal(config):
        raise WorkbenchError(
            f"{config.model_type} is not a causal language model",
            where=name,
            fix="Set `model` to a decoder-only one, such as a Llama, Qwen or GPT-2.",
        )
    if head != "lm" and type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        message = f"transformers has no scoring head for {config.model_type} models"
        raise WorkbenchError(message, where=name, fix="Use another model, such as a Llama, Qwen or GPT-2.")


def _kind_of(key: str) -> str:
    """A weight's name from its layer's number on, less that number."""
    return re.sub(r"^.*?\.\d+\.", "*.", key)


def load_base(name: str, dtype: str, head: Head = "lm", dropout: float | None = None, **options: Any) -> Any:
    """Without the adapter, if `name` is one. `options` go to from_pretrained."""
    config = read_config(name)
    _refuse_unfit(config, name, head)
    is_trained_scorer = any(x.endswith("ForSequenceClassification") for x in config.architectures or [])
    has_new_head = not is_trained_scorer and (head == "score" or (head != "lm" and adapter_config(name)))
    if has_new_head:
        config.num_labels = 1
    for holder, key, _ in list(dropout_rates(config)) if dropout is not None else []:
        vars(holder)[key] = dropout  # setattr would refuse a float where the default is 0
    kind = (
        transformers.AutoModelForCausalLM if head == "lm" else transformers.AutoModelForSequenceClassification
    )
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would warn of the new head
    try:
        model, loading = kind.from_pretrained(
            base_of(name),
            config=config,
            dtype=torch_dtype(dtype),
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    missing = sorted(
        key for key in loading["missing_keys"] if not (has_new_head and key.startswith("score."))
    )
    if missing:
        raise WorkbenchError(
            f"{len(missing)} of its weights are missing and would start at random, such as {missing[0]}",
            where=name,
            fix=f"Use a whole checkpoint of a {'causal language model' if head == 'lm' else 'classifier'}.",
        )
    kinds = {_kind_of(key) for key in model.state_dict()}
    if spare := sorted(key for key in loading["unexpected_keys"] if _kind_of(key) in kinds):
        message = f"it has weights for more layers than its config.json states, such as {spare[0]}"
        raise WorkbenchError(message, where=name, fix="Put back the config.json that belongs to them.")
    if loading["error_msgs"]:
        raise WorkbenchError(
            loading["error_msgs"][0], where=name, fix="Its weights and config.json disagree."
        )
    for weight in model.score.parameters() if has_new_head else []:
        getattr(weight, "ds_tensor", weight).data.zero_()  # the same on any ranks, and no noise to unlearn
    return model


def load_model(name: str, dtype: str, head: Head = "lm", dropout: float | None = None, **options: Any) -> Any:
    """A plain transformers model. An adapter is merged in fp32, and the sum is rounded once."""
    if not adapter_config(name):
        return load_base(name, dtype, head, dropout, **options)
    from workbench.nn.lora import with_saved_adapter

    model = with_saved_adapter(load_base(name, "fp32", head, dropout, **options), name).merge_and_unload()
    for weight in model.parameters():  # `to` would round the rotary frequencies too
        weight.data = weight.data.to(torch_dtype(dtype))
    model.config.dtype = torch_dtype(dtype)
    return model.requires_grad_().eval()


def load_for_run(
    name: str,
    dtype: str,
    head: Head,
    settings: Settings,
    is_packed: bool,
    has_adapter: bool,
    sharding: AbstractContextManager[None] | None = None,
    **options: Any,
) -> Any:
    """As a run with these settings holds it. With `has_adapter`, inside the PEFT model that trains one."""
    train, sharding = settings.train, sharding or nullcontext()
    options["dropout"] = 0.0 if settings.spec.has_reference else train.dropout
    if is_packed or head != "classifier":  # train.attention is chosen for another model
        options["attn_implementation"] = attention_for(train, is_packed)
    torch.manual_seed(settings.seed)
    if not has_adapter:
        with nullcontext() if adapter_config(name) else sharding:  # merging needs whole weights
            return load_model(name, dtype, head, **options)
    from workbench.nn import lora

    with sharding:
        base = load_base(name, dtype, head, **options)
    torch.manual_seed(settings.seed)
    if not adapter_config(name):
        return lora.with_new_adapter(base, settings.lora)
    return lora.with_saved_adapter(base, name, keep_reference=settings.spec.has_reference and head == "lm")
