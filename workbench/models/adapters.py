"""A PEFT adapter's folder, which holds no model of its own."""

import json
import os
from contextlib import suppress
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
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise WorkbenchError(f"is a {kind} adapter, not LoRA", where=folder, fix="Merge it with peft first.")
    return config


def _after_a_move(base: Path, adapter: Path) -> Path:
    """Where a base that was inside the adapter's project is now."""
    for run in adapter.parents[:3]:
        with suppress(OSError, ValueError, LookupError, TypeError):
            project_then = json.loads((run / "attempts/1/job.json").read_bytes())["project"]
            return run.parents[1] / base.relative_to(project_then)
    return base


def base_of(model: str) -> str:
    """The model that an adapter belongs on; any other model itself."""
    config = adapter_config(model)
    if config is None:
        return model
    base: str = config["base_model_name_or_path"]
    for place in (Path(base), _after_a_move(Path(base), Path(model))):
        if os.path.isfile(place / "config.json"):
            return str(place.resolve())
    if Path(base).is_absolute():
        raise WorkbenchError(
            f"its base model {base} is gone",
            where=Path(model) / ADAPTER_CONFIG,
            fix="Put it back, or correct base_model_name_or_path.",
        )
    return base
