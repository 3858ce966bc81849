"""The keys of DeepSpeed's JSON that a project's template and overrides are not free to set.

wb.yaml owns some, such as the learning rate: they may be repeated, but not contradicted. Others have to keep
one value for wb's training loop to be correct.
"""

import json
from dataclasses import dataclass
from typing import Any

from workbench.config.project import Project
from workbench.config.schema import DEFAULT_BETAS
from workbench.ds.plan import Plan
from workbench.dtypes import DTYPES
from workbench.schedule import warmup_steps

SCHEDULERS = {"constant": "WarmupLR", "linear": "WarmupDecayLR", "cosine": "WarmupCosineLR"}
"""DeepSpeed's scheduler for each value of `train.schedule` that has one."""

_FIXED: dict[str, tuple[Any, str]] = {
    "torch_autocast.enabled": (False, "it would compute in a dtype other than `dtype`"),
    "bf16.check_grad_overflow": (True, "a non-finite gradient would reach the weights"),
    "zero_optimization.compute_grad_norm": (True, "gradients would be neither clipped nor reported"),
    "managed_gradient_accumulation": (True, "wb marks the end of each step itself"),
    "tensor_parallel.autotp_size": (0, "every rank is given its own examples"),
    "sequence_parallel_size": (1, "every rank is given its own examples"),
}
"""For each key, the only value under which a run is correct, and why."""


@dataclass(frozen=True)
class OwnedKey:
    """A key of DeepSpeed's JSON whose value follows from wb.yaml."""

    owner: str
    """The dotted key of wb.yaml that decides it."""
    allowed: tuple[Any, ...]
    """The values that agree with wb.yaml, starting with the plan's. Only the ZeRO stage can have two, since
    the plan may replace stage 0 by stage 1."""


def owned_keys(project: Project, plan: Plan, steps: int | None) -> dict[str, OwnedKey]:
    """Return the keys that wb.yaml owns, by dotted key. `steps` is the run's length, if that is known yet."""
    train = project.settings.train
    deepspeed = project.settings.deepspeed
    offloads_optimizer = deepspeed.offload != "none"
    offloads_weights = deepspeed.offload == "all"

    def offload_device(is_offloaded: bool) -> OwnedKey:
        return OwnedKey("deepspeed.offload", ("cpu" if is_offloaded else "none",))

    owned = {
        "train_batch_size": OwnedKey("train.batch_size", (train.batch_size,)),
        "train_micro_batch_size_per_gpu": OwnedKey("train.micro_batch_size", (plan.micro_batch_size,)),
        "gradient_accumulation_steps": OwnedKey("train.micro_batch_size", (plan.accumulation_steps,)),
        "gradient_clipping": OwnedKey("train.max_grad_norm", (train.max_grad_norm,)),
        **{f"{name}.enabled": OwnedKey("dtype", (name == plan.dtype,)) for name in DTYPES},
        "data_types.param_dtype": OwnedKey("dtype", (plan.dtype,)),
        "zero_optimization.stage": OwnedKey("deepspeed.zero_stage", (plan.zero_stage, deepspeed.zero_stage)),
        "zero_optimization.offload_optimizer.device": offload_device(offloads_optimizer),
        "zero_optimization.offload_param.device": offload_device(offloads_weights),
        "zero_optimization.cpu_offload": OwnedKey("deepspeed.offload", (offloads_optimizer,)),
        "zero_optimization.cpu_offload_param": OwnedKey("deepspeed.offload", (offloads_weights,)),
        "optimizer.params.lr": OwnedKey("train.lr", (train.lr,)),
        "optimizer.params.weight_decay": OwnedKey("train.weight_decay", (train.weight_decay,)),
        "scheduler.type": OwnedKey("train.schedule", (SCHEDULERS.get(train.schedule),)),
        "scheduler.params.warmup_max_lr": OwnedKey("train.lr", (train.lr,)),
    }
    if train.betas != DEFAULT_BETAS:  # otherwise a project may set them on DeepSpeed's side
        owned["optimizer.params.betas"] = OwnedKey("train.betas", (train.betas,))
    if steps is not None:
        owned["scheduler.params.total_num_steps"] = OwnedKey("train.steps", (steps,))
        owned["scheduler.params.warmup_num_steps"] = OwnedKey("train.warmup", (warmup_steps(train, steps),))
    return owned


def conflict(key: str, value: Any, project: Project, owned: OwnedKey | None) -> str | None:
    """Say why the dotted `key` cannot be `value`, or return None if it can.

    `owned` is the key's entry in `owned_keys`, if it has one.
    """
    if owned and value not in owned.allowed:
        setting = project.value(owned.owner)
        message = f"is {json.dumps(value)}, but {project.where(owned.owner)} is {json.dumps(setting)}"
        implied = owned.allowed[0]
        if implied not in (setting, None):
            message += f", which makes it {json.dumps(implied)}"
        return message
    train = project.settings.train
    if not owned and key.startswith("optimizer.") and train.optimizer != "adamw":
        return f"cannot be set, since {project.where('train.optimizer')} is {train.optimizer}"
    is_not_adam = key == "optimizer.type" and str(value).lower() not in ("adam", "adamw")
    if is_not_adam and train.betas != DEFAULT_BETAS:
        return f"is {json.dumps(value)}, which would not be given {project.where('train.betas')}"
    if key in _FIXED:
        required, reason = _FIXED[key]
        if value != required:
            return f"is {json.dumps(value)}, but must be {json.dumps(required)}: {reason}"
    return None
