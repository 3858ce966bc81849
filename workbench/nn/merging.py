"""Computes with an adapter and its base in fp32 while only one layer of the base is held in fp32.

The base is loaded in the dtype that it is stored in, which changes no value. Each layer is widened when its
turn comes, so the result is that of a base which was loaded in fp32, at half the memory.
"""

import os
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils import parametrize

from workbench.dtypes import DTYPES, canonical
from workbench.models.adapters import adapter_config, base_of
from workbench.models.quantization import stored_format
from workbench.nn.allocator import MappedWeights
from workbench.nn.loading import read_config
from workbench.tensors.opening import open_checkpoint

_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""Values of peft's `init_lora_weights`. PiSSA and the others subtract from the base as they are loaded."""


def lossless_dtype(adapter: str) -> str:
    """Return the narrowest dtype in which the adapter's base can be loaded with nothing rounded."""
    config = read_config(adapter)
    start = (adapter_config(adapter) or {}).get("init_lora_weights", True)
    if stored_format(config.to_dict()) or start not in _STARTS_THAT_KEEP_THE_BASE:
        return "fp32"
    stored = str(config.dtype).removeprefix("torch.")
    if os.path.isdir(base := base_of(adapter)):  # a config that was edited by hand may be wrong
        tensors = open_checkpoint(Path(base)).tensors.values()
        stored = max(tensors, key=lambda tensor: tensor.count).element.name
    return dtype if (dtype := canonical(stored)) in DTYPES else "fp32"


def _outermost_adapted(module: torch.nn.Module) -> list[Any]:
    from peft.tuners.tuners_utils import BaseTunerLayer

    if isinstance(module, BaseTunerLayer):
        return [module]
    return [layer for child in module.children() for layer in _outermost_adapted(child)]


def merge_and_round(model: Any, dtype: torch.dtype) -> None:
    """Merge each of the model's LoRA layers in fp32, and round every weight to `dtype`, once.

    The layers stay wrapped. peft knows that they are merged, and unwraps them without merging again.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer

    mapped = MappedWeights()

    def cast(weight: torch.nn.Parameter, dtype: torch.dtype) -> None:
        old = weight.data
        weight.data = old.to(dtype)
        if old.dtype != dtype:
            mapped.release(old)

    for layer in _outermost_adapted(model):
        for weight in layer.parameters():
            cast(weight, torch.float32)
        for part in layer.modules():
            if isinstance(part, BaseTunerLayer):  # the adapters of experts are nested, one for each matrix
                part.merge()
        for weight in layer.get_base_layer().parameters():
            cast(weight, dtype)
    for weight in model.parameters():  # `model.to` would also round the rotary frequencies, a buffer
        cast(weight, dtype)


class _InFp32(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()


def compute_in_fp32(model: Any) -> Any:
    """Make a model compute in fp32: each 16-bit weight is widened whenever it is used, and then freed."""
    for module in list(model.modules()):
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.is_floating_point() and weight.dtype != torch.float32:
                parametrize.register_parametrization(module, name, _InFp32(), unsafe=True)
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_floating_point():
                setattr(module, name, buffer.float())
    # transformers takes the dtype of the first parameter for the model's, and casts some inputs to it.
    model.register_parameter("dtype_marker", torch.nn.Parameter(torch.zeros(1, dtype=torch.float32)))
    model.config.dtype = torch.float32
    return model
