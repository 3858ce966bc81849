"""Finds the parts of a multimodal model that training on text leaves alone, so that saving can keep them.

They are read from the files that the model was loaded from, which its `name_or_path` gives.
"""

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping

from workbench.models.hub import HUB_NAME, cached_file
from workbench.tensors.shards import weight_map


def _stored_file(model: Any, file: str) -> Path | None:
    name = str(model.name_or_path or "")
    if HUB_NAME.fullmatch(name) and not os.path.isdir(name):
        return cached_file(name, file)
    return Path(name, file) if name and os.path.isfile(Path(name, file)) else None


def stored_config(model: Any) -> dict[str, Any]:
    """Return the config.json that the model came with, or nothing if it is gone."""
    path = _stored_file(model, "config.json")
    return json.loads(path.read_bytes()) if path else {}


def _weight_files(model: Any) -> list[Path]:
    if single := _stored_file(model, "model.safetensors"):
        return [single]
    index = _stored_file(model, "model.safetensors.index.json")
    shards = sorted(set(weight_map(index).values())) if index else []
    return [path for shard in shards if (path := _stored_file(model, shard))]


def stored_tensors(
    model: Any, weights: dict[str, torch.Tensor], towers: set[str], with_unloaded: bool
) -> dict[str, torch.Tensor]:
    """Return the stored tensors that are to be saved in place of, or beside, the state dict `weights`.

    These are the tensors of `towers` that loading only cast to another dtype. `with_unloaded` adds those that
    the class has no place for, such as Qwen3.5's multi-token prediction, which other programs read.
    """
    transforms = get_model_conversion_mapping(model)
    renamings = [one for one in transforms if isinstance(one, core_model_loading.WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, core_model_loading.WeightConverter)]
    own = model.state_dict()
    found = {}
    for path in _weight_files(model):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (it is no dict)
                name, converter = core_model_loading.rename_source_key(
                    key, renamings, converters, model.base_model_prefix, own
                )
                if with_unloaded and name not in own:
                    found[key if converter else name] = file.get_tensor(key)
                elif name in towers and name in weights and not converter:
                    stored, loaded = file.get_tensor(key), weights[name].cpu()
                    if stored.dtype != loaded.dtype and stored.to(loaded.dtype).equal(loaded):
                        found[name] = stored
    return found
