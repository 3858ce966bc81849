"""Builds the `Job` that records what is known of another trainer's run when it starts."""

import argparse
import dataclasses
import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, cast

import torch

from workbench.dtypes import DTYPES
from workbench.hardware import detect, environment
from workbench.nn.shards import rank_and_world
from workbench.runs.job import EXTERNAL_OBJECTIVE, EnvironmentRecord, Job, PlanRecord

_DTYPE_NAMES = {getattr(torch, dtype.torch_name): dtype.name for dtype in DTYPES.values()}

# The next two patterns are for a setting's name in snake case. Any service may issue a `NAME_token` or a
# `NAME_key`, so such a name counts as a credential's unless it is known to be harmless.
_CREDENTIAL = re.compile(
    r"(^|_)(token|key|authorization)$"
    r"|(^|_)(hub|hf|access|auth|api|private)_?(token|key)s?(_id)?$"
    r"|(^|_)secret|password|passwd|passphrase|credential"
)
_HARMLESS = re.compile(
    r"(\w*_)?(bos|eos|eot|eod|pad|unk|sep|cls|mask|start|end|stop|image|video|audio|per)_token"
    r"|(\w*_)?(text|prompt|input|output|label|response|answer|chosen|rejected|sort)_key"  # columns of data
)
_NAME_IN_REPR = re.compile(r"""\b(\w+)['"]?\s*[=:]""")
"""A field's name in an object's text, as in `Login(token='x')` or `{'token': 'x'}`."""


def _names_credential(name: str) -> bool:
    """Tell whether a setting's name is like `wandb_token` or `openaiKey`, and not like `eos_token`."""
    camel_case_split = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name)
    snake_case = re.sub(r"\W+", "_", camel_case_split).lower()
    return bool(_CREDENTIAL.search(snake_case)) and not _HARMLESS.fullmatch(snake_case)


def _fields_of(value: Any) -> Mapping[Any, Any] | None:
    """Return the fields of a mapping, dataclass, namespace or named tuple, or None for any other value."""
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # A field that its author keeps out of the repr may be confidential, whatever its name.
        names = [field.name for field in dataclasses.fields(value) if field.repr]
        return {name: getattr(value, name, None) for name in names}
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return vars(value)
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    return None


def _storable(value: Any, ancestor_ids: tuple[int, ...] = ()) -> Any:
    """Convert settings to what JSON can hold, without those whose names suggest a credential.

    People share run folders. Only names are examined, so a password inside a URL, say, is still stored.
    """
    if isinstance(value, str | int | float | None):
        return value
    class_only = f"<{type(value).__name__}>"
    if id(value) in ancestor_ids:  # it contains itself
        return class_only
    ancestor_ids = (*ancestor_ids, id(value))
    fields = _fields_of(value)
    if fields is not None:
        kept = {str(name): item for name, item in fields.items() if not _names_credential(str(name))}
        return {name: _storable(item, ancestor_ids) for name, item in kept.items()}
    if isinstance(value, list | tuple):
        return [_storable(item, ancestor_ids) for item in value]
    # Any other object is stored as its text, from which a single field cannot be removed safely.
    text = str(value)
    return class_only if any(map(_names_credential, _NAME_IN_REPR.findall(text))) else text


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

    `refusals` has each action of `wb runs` that the trainer cannot serve, with the reason. `dtype` is the
    dtype of mixed precision, if the trainer uses that. Otherwise the weights' dtype is recorded.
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
