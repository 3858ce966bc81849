"""Reads a PEFT adapter's folder, which holds only the adapter's weights, and finds its base model."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from workbench.errors import WorkbenchError

ADAPTER_CONFIG = "adapter_config.json"


def adapter_config(model: str | Path) -> dict[str, Any] | None:
    """Return a LoRA adapter's configuration, or None for a full model or a Hugging Face name."""
    folder = Path(model)
    is_adapter = folder.is_absolute() and (folder / ADAPTER_CONFIG).is_file()
    if not is_adapter or (folder / "config.json").exists():
        return None
    try:
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict) or not isinstance(config.get("base_model_name_or_path"), str):
        raise WorkbenchError(
            "is damaged, or names no base model", where=folder / ADAPTER_CONFIG, fix="Restore it from a copy."
        )
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise WorkbenchError(f"is a {kind} adapter, not LoRA", where=folder, fix="Merge it with peft first.")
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
            fix="Put it back, or correct base_model_name_or_path.",
        )
    return base  # a Hugging Face name
