"""Exact parameter counts for any family that transformers has, from a model that holds no memory."""

from dataclasses import replace
from typing import Any

import torch
import transformers

from workbench.models.shape import Linear, Shape
from workbench.nn.loading import adaptable_layers


def counted(config: dict[str, Any], shape: Shape) -> Shape:
    """`shape` as it is, if transformers cannot build the model without the model's own code."""
    is_scorer = any(str(x).endswith("ForSequenceClassification") for x in config.get("architectures") or [])
    transformers.logging.set_verbosity_error()
    try:
        settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(dict(config))
        is_masked = type(settings) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        kind = transformers.AutoModel if is_scorer and is_masked else transformers.AutoModelForCausalLM
        with torch.device("meta"):
            model = kind.from_config(settings, trust_remote_code=False)
    except Exception:  # each family validates its config in its own way
        return shape
    head, linears = model.get_output_embeddings(), []
    for name, layer in adaptable_layers(model).items():
        sides = layer.weight.shape[::-1] if isinstance(layer, torch.nn.Linear) else layer.weight.shape
        linears.append(Linear(name, *sides))
    tied = head is None or head.weight is model.get_input_embeddings().weight
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return replace(shape, parameters=parameters, linears=tuple(linears), tied=tied, exact=True)
