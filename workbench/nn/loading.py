"""Loads a Hugging Face model, and refuses one whose weights would partly be random.

`name` is always a Hub name or a folder. If it is an adapter, only its base is loaded here, and
`adapted.py` puts the two together.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
import transformers

from workbench.config.schema import Train
from workbench.dtypes import DTYPES
from workbench.errors import WorkbenchError
from workbench.models.adapters import adapter_config, base_of
from workbench.nn.attention import PACKED

LoadAs = Literal["lm", "score", "classifier"]
"""The head to load a model with.

`lm`: next-token logits. `score`: one number from a decoder, with a new head if the model has none.
`classifier`: the head that it was trained with, on a decoder or an encoder.
"""


def torch_dtype(dtype: str) -> torch.dtype:
    """Return the torch dtype for a name such as `bf16`."""
    return getattr(torch, DTYPES[dtype].torch_name)


def read_config(name: str) -> Any:
    """Return the transformers config of a model, or of an adapter's base."""
    return transformers.AutoConfig.from_pretrained(base_of(name), trust_remote_code=False)


def dropout_rates(config: Any) -> Iterator[tuple[Any, str, float]]:
    """Yield every dropout rate of a config and its nested configs, as (that config, key, rate)."""
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from dropout_rates(value)
        elif re.search("dropout|pdrop", key) and type(value) in (int, float):
            yield config, key, value


def is_causal(config: Any) -> bool:
    """Whether the config is of a decoder-only model, in which no token sees those after it."""
    # transformers also loads BERT and its kin as causal models, though their attention goes both ways.
    is_masked_lm = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    sees_ahead = config.is_encoder_decoder or (is_masked_lm and not getattr(config, "is_decoder", False))
    return not sees_ahead and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def attention_for(train: Train, is_packed: bool) -> str | None:
    """Return the `attn_implementation` to load a model with. None leaves the choice to transformers."""
    if is_packed:
        return PACKED
    return None if train.attention == "auto" else train.attention


def _refuse_unfit(config: Any, name: str, head: LoadAs) -> None:
    if head != "classifier" and not is_causal(config):
        raise WorkbenchError(
            f"{config.model_type} is not a causal language model",
            where=name,
            fix="Set `model` to a decoder-only one, such as a Llama, Qwen or GPT-2.",
        )
    if head != "lm" and type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        message = f"transformers has no scoring head for {config.model_type} models"
        raise WorkbenchError(message, where=name, fix="Use another model, such as a Llama, Qwen or GPT-2.")


def _needs_new_head(config: Any, name: str, head: LoadAs) -> bool:
    """Whether the stored weights lack the scoring head that the model is loaded with."""
    if head == "lm" or any(kind.endswith("ForSequenceClassification") for kind in config.architectures or []):
        return False
    # A classifier that is an adapter on a language model keeps its head in the adapter.
    return head == "score" or bool(adapter_config(name))


def _without_layer_number(key: str) -> str:
    """`model.layers.7.mlp.up_proj.weight` becomes `*.mlp.up_proj.weight`."""
    return re.sub(r"^.*?\.\d+\.", "*.", key)


def _refuse_mismatched_weights(
    model: Any, report: dict[str, Any], name: str, head: LoadAs, has_new_head: bool
) -> None:
    """Raise on what from_pretrained only warns about. `report` is its `output_loading_info`."""
    missing = sorted(key for key in report["missing_keys"] if not (has_new_head and key.startswith("score.")))
    if missing:
        kind = "causal language model" if head == "lm" else "classifier"
        raise WorkbenchError(
            f"{len(missing)} of its weights are missing and would start at random, such as {missing[0]}",
            where=name,
            fix=f"Use a complete checkpoint of a {kind}.",
        )
    layer_weights = {_without_layer_number(key) for key in model.state_dict()}
    extra = sorted(key for key in report["unexpected_keys"] if _without_layer_number(key) in layer_weights)
    if extra:
        message = f"it has weights for more layers than its config.json states, such as {extra[0]}"
        raise WorkbenchError(message, where=name, fix="Put back the config.json that belongs to them.")
    if report["error_msgs"]:
        raise WorkbenchError(report["error_msgs"][0], where=name, fix="Its weights and config.json disagree.")


@contextmanager
def without_warnings() -> Iterator[None]:
    """Within this context, transformers logs only errors."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def auto_class(head: LoadAs) -> Any:
    """Return the transformers class that builds a model with this head."""
    if head == "lm":
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForSequenceClassification


def load_base(
    name: str, dtype: str, head: LoadAs = "lm", dropout: float | None = None, **options: Any
) -> Any:
    """Load a model or, if `name` is an adapter, only its base.

    `dropout` replaces all of the model's dropout rates. `options` go to from_pretrained.
    """
    config = read_config(name)
    _refuse_unfit(config, name, head)
    has_new_head = _needs_new_head(config, name, head)
    if has_new_head:
        config.num_labels = 1
    if dropout is not None:
        for holder, key, _ in list(dropout_rates(config)):
            vars(holder)[key] = dropout  # setattr would refuse a float where the default is the integer 0
    with without_warnings():  # it would warn of the new head
        model, report = auto_class(head).from_pretrained(
            base_of(name),
            config=config,
            dtype=torch_dtype(dtype),
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
    _refuse_mismatched_weights(model, report, name, head, has_new_head)
    if has_new_head:
        # Zeros are the same on any number of ranks, and leave no noise to unlearn.
        for weight in model.score.parameters():
            getattr(weight, "ds_tensor", weight).data.zero_()  # `ds_tensor` is the shard under ZeRO-3
    return model
