"""Counts the parameters of any model that transformers can build, without allocating its weights."""

from dataclasses import replace
from typing import Any

import torch
import transformers

from workbench.models.shape import Linear, Shape
from workbench.nn.lora import adaptable_layers


def _build_without_weights(config: dict[str, Any]) -> Any:
    parsed = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(dict(config))
    architectures = config.get("architectures") or []
    is_classifier = any(str(name).endswith("ForSequenceClassification") for name in architectures)
    is_encoder = is_classifier and type(parsed) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    auto_class = transformers.AutoModel if is_encoder else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        return auto_class.from_config(parsed, trust_remote_code=False)


def counted(config: dict[str, Any], shape: Shape) -> Shape:
    """Return `shape`, an estimate from config.json, with exact counts in place of the estimated ones.

    It stays an estimate if transformers cannot build the model without running the model's own code.
    """
    transformers.logging.set_verbosity_error()
    try:
        model = _build_without_weights(config)
    except Exception:  # each family validates its config in its own way
        return shape
    linears = []
    for name, layer in adaptable_layers(model).items():
        if isinstance(layer, torch.nn.Linear):
            outputs, inputs = layer.weight.shape
        else:  # GPT-2's Conv1D stores the transpose
            inputs, outputs = layer.weight.shape
        linears.append(Linear(name, inputs, outputs))
    head = model.get_output_embeddings()
    tied = head is None or head.weight is model.get_input_embeddings().weight
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return replace(shape, parameters=parameters, linears=tuple(linears), tied=tied, exact=True)
