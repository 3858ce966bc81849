"""Reads a PEFT adapter's folder, which holds only the adapter's weights, and finds its base model."""

import atexit
import json
import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from workbench.errors import WorkbenchError
from workbench.library_errors import first_line
from workbench.models.hub import COMMIT, at_revision, split_revision
from workbench.runs.layout import Run

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
BASE_DIGEST = "base_weights_digest"
"""The entry of the weights' metadata that identifies the base on which they were trained."""

ROW_FOR_EACH_TOKEN = re.compile(
    r"(?:^|\.)(embed_tokens|embed_in|embed_out|embeddings?|wte|word_embeddings|tok_embeddings|lm_head)"
    r"(\.token_adapter)?(\.base_layer|\.original_module)?\.weight$"
)
"""Finds the embeddings and the head among a file's tensors. Its first group is the layer's name."""
_UNSERVED_OPTIONS = {
    "alora_invocation_tokens": "it acts only after certain tokens, so no merged model computes what it does",
    "arrow_config": "it routes between other adapters, which are not in its folder",
    "megatron_config": "peft would import the module that it names, and wb runs no code from an adapter",
}
"""The options of peft's LoRA with which an adapter is refused, and why."""


def adapter_config(model: str | Path) -> dict[str, Any] | None:
    """Return a LoRA adapter's configuration, or None for a full model or a Hugging Face name."""
    folder = Path(model)
    is_adapter = folder.is_absolute() and (folder / ADAPTER_CONFIG).is_file()
    if not is_adapter or (folder / "config.json").exists():
        return None
    return read_adapter_config(folder)


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """Read the folder's adapter_config.json, and refuse an adapter that wb cannot serve."""
    path, restore = folder / ADAPTER_CONFIG, "Correct it, or restore it from a copy."
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise WorkbenchError(f"is damaged: {first_line(error)}", where=path, fix=restore) from None
    if not isinstance(config, dict) or not isinstance(config.get("base_model_name_or_path"), str):
        raise WorkbenchError("names no base model in base_model_name_or_path", where=path, fix=restore)
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        message = f"its peft_type is {kind!r}, and wb reads only 'LORA'"
        raise WorkbenchError(message, where=path, fix="Merge another kind of adapter with peft first.")
    for key, types, what in (("r", int, "a whole number"), ("lora_alpha", (int, float), "a number")):
        if key in config and not isinstance(config[key], types):
            raise WorkbenchError(f"its {key} is {config[key]!r}, not {what}", where=path, fix=restore)
    for option, why in _UNSERVED_OPTIONS.items():
        if config.get(option):
            raise WorkbenchError(
                f"has {option}: {why}", where=folder, fix="Use an adapter without that option."
            )
    return config


def _base_after_project_moved(base: Path, adapter: Path) -> Path:
    """Return where a base model that was inside the adapter's project is now, or else `base` itself."""
    # The adapter lies up to three levels inside PROJECT/runs/NAME, whose first job recorded PROJECT's path.
    for run in adapter.parents[:3]:
        with suppress(OSError, ValueError, LookupError, TypeError):
            old_project = json.loads((run / "attempts/1/job.json").read_bytes())["project"]
            return run.parents[1] / base.relative_to(old_project)
    return base


def base_of(model: str) -> str:
    """Return an adapter's base model. Any other model is its own base."""
    config = adapter_config(model)
    if config is None:
        return model
    base: str = config["base_model_name_or_path"]
    for folder in (Path(base), _base_after_project_moved(Path(base), Path(model))):
        if os.path.isfile(folder / "config.json"):
            return str(folder.resolve())
    # The built-in model lives in a cache, which may be deleted at any time.
    if built_in := re.search(r"/\.?wb/tiny-(\d+)$", base):
        from workbench.models import tiny

        return str(tiny.materialise(user_cache_path("wb"), seed=int(built_in[1])))
    if Path(base).is_absolute():
        raise WorkbenchError(
            f"its base model {base} is gone",
            where=Path(model) / ADAPTER_CONFIG,
            fix="Put it back, or correct base_model_name_or_path. `wb export` also takes --model BASE.",
        )
    # A Hugging Face name. Some trainers put a word of their own in `revision`, so only a commit counts.
    revision = str(config.get("revision"))
    return at_revision(base, revision) if COMMIT.fullmatch(revision) else base


def base_entries(base: str) -> dict[str, str | None]:
    """Return the entries by which an adapter's configuration names this base."""
    name, revision = split_revision(base)
    return {"base_model_name_or_path": name, "revision": revision}


def trainable_token_ids(config: dict[str, Any]) -> set[int]:
    """Return the tokens whose rows an adapter with this configuration holds one by one."""
    indices = config.get("trainable_token_indices") or []
    return {index for ids in (indices.values() if isinstance(indices, dict) else [indices]) for index in ids}


def saved_vocabulary_size(model: str, base_size: int) -> int:
    """Return the number of tokens that an adapter was trained with, whose base has `base_size`."""
    config = adapter_config(model)
    if config is None:
        return base_size
    from workbench.tensors.opening import open_checkpoint  # it imports numpy

    for name, tensor in open_checkpoint(Path(model)).tensors.items():
        if ROW_FOR_EACH_TOKEN.search(name):
            return tensor.shape[0]
    return max(base_size, max(trainable_token_ids(config), default=0) + 1)


def recorded_base_digest(adapter: str) -> str | None:
    """Return the `weights_digest` of the base that wb trained this adapter on, or None if it is unknown."""
    from safetensors import SafetensorError, safe_open

    folder = Path(adapter)
    with suppress(OSError, SafetensorError), safe_open(folder / ADAPTER_WEIGHTS, "numpy") as file:
        if digest := (file.metadata() or {}).get(BASE_DIGEST):
            return str(digest)
    if folder.name in ("model", "model-ema"):  # an adapter without that entry may still lie in its run
        with suppress(OSError, ValueError, LookupError, TypeError):
            # The last attempt's, since a run with no checkpoint may be resumed with another model.
            job = json.loads(Run(folder.parent).attempts()[-1].job.read_bytes())
            return job["extras"]["frozen"]["model"]["weights"]
    return None


def on_base(adapter: Path, base: str) -> str:
    """Return a folder that is the adapter with another base, and lasts until this process ends."""
    folder = Path(tempfile.mkdtemp(prefix="wb-adapter-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for path in adapter.iterdir():
        if path.name != ADAPTER_CONFIG:
            (folder / path.name).symlink_to(path)
    config = (adapter_config(adapter) or {}) | base_entries(base)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config))
    return str(folder)
