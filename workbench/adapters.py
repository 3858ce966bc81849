"""A PEFT adapter's folder, which holds no model of its own."""

import json
import os
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError

ADAPTER_CONFIG = "adapter_config.json"


def adapter_config(model: str | Path) -> dict[str, Any] | None:
    """None for a whole model, or for a Hugging Face name."""
    folder = Path(model)
    if (
        not folder.is_absolute()
        or not (folder / ADAPTER_CONFIG).is_file()
        or (folder / "config.json").exists()
    ):
        return None
    try:
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict) or not isinstance(config.get("base_model_name_or_path"), str):
        raise WorkbenchError(
            "is damaged, or names no base model", where=folder / ADAPTER_CONFIG, fix="Restore it from a copy."
        )
    return config


def base_of(model: str) -> str:
    """The model that an adapter belongs on; any other model itself."""
    config = adapter_config(model)
    if config is None:
        return model
    base: str = config["base_model_name_or_path"]
    # A run's base is often in the same project, which may have moved since.
    inside_project = Path(model).parents[2:3] or [Path(model)]
    tails = (Path(*Path(base).parts[-length:]) for length in (3, 2, 1))
    places = [Path(base), *(inside_project[0] / tail for tail in tails if Path(base).is_absolute())]
    if found := next((place for place in places if os.path.isfile(place / "config.json")), None):
        return str(found.resolve())
    if Path(base).is_absolute():
        raise WorkbenchError(
            f"its base model {base} is gone",
            where=Path(model) / ADAPTER_CONFIG,
            fix="Put it back, or correct base_model_name_or_path.",
        )
    return base
