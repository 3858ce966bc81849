"""Builds the `Job` that records what is known of another trainer's run when it starts."""

import json
import re
from typing import Any, cast

import torch

from workbench.dtypes import DTYPES
from workbench.hardware import detect, environment
from workbench.nn.shards import rank_and_world
from workbench.runs.job import EXTERNAL_OBJECTIVE, EnvironmentRecord, Job, PlanRecord

_DTYPE_NAMES = {getattr(torch, dtype.torch_name): dtype.name for dtype in DTYPES.values()}
# It matches `hub_token`, `api-key` and `db_password`, but not `eos_token`.
_SECRET_KEY = re.compile(
    r"(^|[\W_])((hub|hf|access|auth|api|secret)[-_]?(token|key)|secret|password)$|^token$", re.IGNORECASE
)


def _storable(value: Any) -> Any:
    """Convert settings to what JSON can hold. Run folders get shared, so credentials are left out."""
    if isinstance(value, dict):
        return {str(key): _storable(item) for key, item in value.items() if not _SECRET_KEY.search(str(key))}
    if isinstance(value, list | tuple):
        return [_storable(item) for item in value]
    return json.loads(json.dumps(value, default=str))


def external_job(
    model: torch.nn.Module | None,
    settings: dict[str, Any],
    steps: int,
    start_step: int,
    refusals: dict[str, str],
    dtype: str | None = None,
    zero_stage: int | None = None,
) -> Job:
    """Describe a run of another trainer, whose own `settings` are stored in place of wb's.

    `dtype` is that of mixed precision, if the trainer uses it. Otherwise the model's is recorded.
    """
    name = "unnamed"
    plan: dict[str, Any] = {"device": "cpu", "dtype": dtype, "world_size": rank_and_world()[1]}
    if model is not None:
        name = getattr(model, "name_or_path", None) or type(model).__name__
        weight = next(model.parameters(), None)
        if weight is not None:
            plan["device"] = weight.device.type
            plan["dtype"] = dtype or _DTYPE_NAMES.get(weight.dtype)
    if zero_stage is not None:
        plan["zero_stage"] = zero_stage
    return Job(
        settings={"model": name} | _storable(settings) | {"objective": EXTERNAL_OBJECTIVE},
        plan=cast(PlanRecord, plan),
        model=name,
        data={},
        steps=steps,
        notes=[],
        refusals=refusals,
        environment=cast(EnvironmentRecord, environment(detect())),
        start_step=start_step,
    )
