"""Loads a model whose weights are stored quantised, and unpacks them into ordinary ones.

Unpacking changes no value: each weight becomes the number that its code and scale stand for.
"""

from typing import Any

import torch
from transformers.quantizers import AutoHfQuantizer
from transformers.quantizers.base import SequentialLlama4TextExperts

from workbench.errors import WorkbenchError
from workbench.models.quantization import (
    BITSANDBYTES,
    READ_BY_GPTQMODEL,
    UNPACKED_ON_LOAD,
    USE_ORIGINAL,
    can_unpack,
    require_packages,
    stored_format,
)


def take_quantization(config: Any) -> dict[str, Any]:
    """Remove `quantization_config` from a config and its text model's, and return it."""
    found = [vars(holder).pop("quantization_config", None) for holder in (config, config.get_text_config())]
    return dict(found[0] or found[1] or {})


def prepare(config: Any, name: str, needs_floats: bool) -> bool:
    """Ready `config` for from_pretrained, and return whether `unpack` must follow.

    Without `needs_floats`, weights stay quantised if they can be computed with as they are.
    """
    method = stored_format(config.to_dict())
    if method is None:
        return False
    settings = config.quantization_config = take_quantization(config)
    if not AutoHfQuantizer.supports_quant_method({"quant_method": method} | settings):
        # It would only warn, and read the codes as weights.
        message = f"its weights are stored in {method}, which transformers cannot read"
        raise WorkbenchError(message, where=name, fix=USE_ORIGINAL)
    if needs_floats and not can_unpack(method):
        message = f"its weights are stored in {method}, and cannot be unpacked to be changed or merged with"
        raise WorkbenchError(message, where=name, fix=USE_ORIGINAL)
    require_packages(method, name)
    if method in UNPACKED_ON_LOAD:
        settings["dequantize"] = True
    if method in READ_BY_GPTQMODEL:
        settings["backend"] = "auto_trainable"  # the fastest kernels, such as Marlin, have no backward pass
    if method != BITSANDBYTES:
        return False
    if skipped := settings.get("llm_int8_skip_modules"):  # the list replaces the default, which has the head
        settings["llm_int8_skip_modules"] = [*skipped, "score"]
    return needs_floats


def unpack(model: Any) -> Any:
    """Replace the layers of bitsandbytes by ordinary ones in the model's dtype."""
    model = model.dequantize()
    model.is_loaded_in_4bit = model.is_loaded_in_8bit = False  # peft chooses its layers by these
    return model.requires_grad_()


def keep_backward_pass(model: Any) -> None:
    """Stop gptqmodel from repacking a layer whose first call needs no gradient, as in an evaluation.

    On a CPU it would do so for good, for a kernel through which no gradient passes.
    """
    for layer in model.modules():
        if is_packed_linear(layer) and getattr(layer, "linear_mode", "") is None:
            layer.linear_mode = "train"


def is_packed_linear(layer: torch.nn.Module) -> bool:
    """Whether this is a linear layer of GPTQ or AWQ. Unlike those of bitsandbytes, it is no `nn.Linear`."""
    return "qweight" in dict(layer.named_buffers(recurse=False))


def join_experts(model: Any) -> Any:
    """Give an unpacked Llama 4 its published form, in which one tensor holds a matrix of every expert.

    A quantised one has linear layers for each expert. An adapter on those has to be merged first.
    """
    split = [name for name, it in model.named_modules() if isinstance(it, SequentialLlama4TextExperts)]
    for name in split:
        from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

        experts = model.get_submodule(name)
        if any(type(layer) is not torch.nn.Linear for layer in experts.modules() if hasattr(layer, "weight")):
            continue  # they are still quantised
        with torch.device("meta"):
            joined = Llama4TextExperts(model.config.get_text_config())
        gate_up = [torch.cat([expert.gate_proj.weight, expert.up_proj.weight]).T for expert in experts]
        joined.gate_up_proj = torch.nn.Parameter(torch.stack(gate_up))
        joined.down_proj = torch.nn.Parameter(torch.stack([expert.down_proj.weight.T for expert in experts]))
        model.set_submodule(name, joined.train(experts.training))
    return model
