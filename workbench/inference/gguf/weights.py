"""Opens a model's weights in the highest precision that they are stored in, so that GGUF rounds them once.

A model's files, a checkpoint's master weights and a plain LoRA adapter are read a few rows at a time, and
the model is never in memory. Anything else goes through the loader.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from workbench.inference import loading
from workbench.inference.checkpoints import open_masters, refuse_damaged_model
from workbench.inference.stored_model import StoredModel
from workbench.models.adapters import ADAPTER_CONFIG, adapter_config, base_of, read_adapter_config
from workbench.models.config import model_config
from workbench.models.quantization import stored_format
from workbench.models.weights import locate_weights
from workbench.tensors.opening import open_checkpoint

_TEXT_MODEL_PREFIX = re.compile(r"^(base_model\.|model\.|language_model\.)*")
_LORA_MATRIX = re.compile(r"(layers\..*)\.lora_[AB]\.weight")
_PLAIN_LORA_KEYS = frozenset({
    "auto_mapping", "base_model_name_or_path", "bias", "exclude_modules", "inference_mode",
    "init_lora_weights", "layers_pattern", "layers_to_transform", "lora_alpha", "lora_dropout",
    "megatron_core", "peft_type", "peft_version", "qalora_group_size", "r", "revision", "target_modules",
    "task_type", "use_rslora",
})  # fmt: skip
"""An adapter that sets any other key may compute something other than W + scale · B A."""


class Weight(Protocol):
    """A tensor whose values are read on demand, as those of `workbench.tensors` are."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def values(self, start: int, stop: int) -> np.ndarray:
        """Return the elements from `start` up to `stop`, in row-major order. They are whole rows."""


Weights = dict[str, Weight]
"""By the names that they have in the text model, such as `layers.0.mlp.up_proj.weight`."""


def _read(weight: Weight) -> np.ndarray:
    return weight.values(0, math.prod(weight.shape)).astype(np.float32).reshape(weight.shape)


@dataclass(frozen=True)
class _Merged:
    """W + scale · B A, in fp32."""

    base: Weight
    lora_a: Weight
    lora_b: Weight
    scale: float

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def values(self, start: int, stop: int) -> np.ndarray:
        columns = self.shape[1]
        update = _read(self.lora_b)[start // columns : stop // columns] @ _read(self.lora_a)
        return self.base.values(start, stop) + np.float32(self.scale) * update.ravel()


@dataclass(frozen=True)
class _Loaded:
    """A weight of a model that is in memory."""

    tensor: torch.Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def values(self, start: int, stop: int) -> np.ndarray:
        return self.tensor.flatten()[start:stop].float().numpy()


def _by_text_model_name(weights: Mapping[str, Weight]) -> Weights:
    return {_TEXT_MODEL_PREFIX.sub("", name).replace(".base_layer", ""): it for name, it in weights.items()}


def _open_files(model: str) -> Weights:
    refuse_damaged_model(model)
    path = Path(model) if Path(model).is_absolute() else locate_weights(model)
    return _by_text_model_name(open_checkpoint(path).tensors)


def _is_plain_lora(config: dict[str, Any]) -> bool:
    # PiSSA and its kin change the base when the adapter is loaded.
    keeps_base = config.get("init_lora_weights", True) in (True, False, "gaussian")
    keys = {key for key, value in config.items() if value}
    return config.get("peft_type") == "LORA" and keeps_base and keys <= _PLAIN_LORA_KEYS


def _with_lora(base: Weights, adapter: Weights, config: dict[str, Any]) -> Weights | None:
    """Return the weights with the adapter merged, or None if it holds more than matrices that fit them."""
    rank = config["r"]
    scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
    merged = dict(base)
    for name, tensor in adapter.items():
        if name.endswith(".bias") and name in base:  # a checkpoint has the base's, trained or not
            merged[name] = tensor
            continue
        if not (match := _LORA_MATRIX.fullmatch(name)):
            return None
        weight = base.get(f"{match[1]}.weight")
        lora_a, lora_b = (adapter.get(f"{match[1]}.lora_{matrix}.weight") for matrix in "AB")
        if not weight or not lora_a or not lora_b:
            return None
        if (lora_b.shape, lora_a.shape) != ((weight.shape[0], rank), (rank, weight.shape[-1])):
            return None
        merged[f"{match[1]}.weight"] = _Merged(weight, lora_a, lora_b, scale)
    return merged


def _open_lazily(source: StoredModel) -> Weights | None:
    """Return the weights without loading the model, or None if that takes the loader."""
    masters: Weights = {}
    config = adapter_config(source.model)
    if source.checkpoint:
        masters = _by_text_model_name(open_masters(source.checkpoint).tensors)
        if not (source.checkpoint / ADAPTER_CONFIG).is_file():
            return masters
        config = read_adapter_config(source.checkpoint)
    if stored_format(model_config(source.project, source.model)):
        return None
    if not config:
        return _open_files(source.model)
    if not _is_plain_lora(config):
        return None
    saved = _open_files(source.model) if adapter_config(source.model) else {}
    return _with_lora(_open_files(base_of(source.model)), saved | masters, config)


def open_weights(source: StoredModel, dtype: str) -> Weights:
    """Open the weights, with any adapter merged. If the model has to be loaded for that, it is in `dtype`."""
    if weights := _open_lazily(source):
        return weights
    model = loading.load(source, dtype, unpack=True)
    return _by_text_model_name({name: _Loaded(tensor) for name, tensor in model.state_dict().items()})
