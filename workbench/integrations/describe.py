"""What is known of another trainer's run when it starts."""

import json
import re
from typing import Any

import torch

from workbench.dtypes import DTYPES
from workbench.hardware import detect, environment
from workbench.nn.shards import rank_and_world
from workbench.runs.job import Job

_DTYPE_NAMES = {getattr(torch, dtype.torch_name): dtype.name for dtype in DTYPES.values()}
_SECRET = re.compile(
    r"(^|[\W_])((hub|hf|access|auth|api|secret)[-_]?(token|key)|secret|password)$|^token$", re.IGNORECASE
)


def _plain(value: Any) -> Any:
    """As JSON can hold it. Run folders get shared, so credentials are left out."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items() if not _SECRET.search(str(key))}
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    return json.loads(json.dumps(value, default=str))


def describe(
    model: torch.nn.Module | None,
    settings: dict[str, Any],
    steps: int,
    start_step: int,
    refusals: dict[str, str],
    **plan: Any,
) -> Job:
    first = next(model.parameters(), None) if model is not None else None
    name = getattr(model, "name_or_path", None) or ("unnamed" if model is None else type(model).__name__)
    found = {
        "device": first.device.type if first is not None else "cpu",
        "dtype": _DTYPE_NAMES.get(first.dtype) if first is not None else None,
        "world_size": rank_and_world()[1],
    }
    return Job(
        settings={"model": name} | _plain(settings) | {"objective": "external"},
        plan=found | {key: value for key, value in plan.items() if value is not None},
        model=name,
        data={},
        steps=steps,
        notes=[],
        refusals=refusals,
        environment=environment(detect()),
        start_step=start_step,
    )
