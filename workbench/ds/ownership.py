"""DeepSpeed keys that wb.yaml decides, or that wb's loop depends on, and what may be said of them."""

import json
from dataclasses import dataclass
from typing import Any

from workbench.config.project import Project
from workbench.ds.plan import Plan
from workbench.dtypes import DTYPES
from workbench.schedule import warmup_steps

SCHEDULERS = {"constant": "WarmupLR", "linear": "WarmupDecayLR", "cosine": "WarmupCosineLR"}

# Key -> the only value under which a run is right, and what goes wrong otherwise.
_FIXED: dict[str, tuple[Any, str]] = {
    "torch_autocast.enabled": (False, "it would compute in a dtype other than `dtype`"),
    "bf16.check_grad_overflow": (True, "a non-finite gradient would reach the weights"),
    "zero_optimization.compute_grad_norm": (True, "gradients would be neither clipped nor reported"),
    "managed_gradient_accumulation": (True, "wb marks the end of each step itself"),
    "tensor_parallel.autotp_size": (0, "every rank is given its own examples"),
    "sequence_parallel_size": (1, "every rank is given its own examples"),
}


@dataclass(frozen=True)
class Claim:
    owner: str
    """The key of wb.yaml that decides."""
    allowed: tuple[Any, ...]


def claims(project: Project, plan: Plan, steps: int | None) -> dict[str, Claim]:
    train, deepspeed = project.settings.train, project.settings.deepspeed
    optimizer_offloaded, all_offloaded = deepspeed.offload != "none", deepspeed.offload == "all"

    def device(offloaded: bool) -> Claim:
        return Claim("deepspeed.offload", ("cpu",) if offloaded else ("none",))

    table = {
        "train_batch_size": Claim("train.batch_size", (train.batch_size,)),
        "train_micro_batch_size_per_gpu": Claim("train.micro_batch_size", (plan.micro_batch_size,)),
        "gradient_accumulation_steps": Claim("train.micro_batch_size", (plan.accumulation_steps,)),
        "gradient_clipping": Claim("train.max_grad_norm", (train.max_grad_norm,)),
        **{f"{name}.enabled": Claim("dtype", (name == plan.dtype,)) for name in DTYPES},
        "data_types.param_dtype": Claim("dtype", (plan.dtype,)),
        "zero_optimization.stage": Claim("deepspeed.zero_stage", (plan.zero_stage, deepspeed.zero_stage)),
        "zero_optimization.offload_optimizer.device": device(optimizer_offloaded),
        "zero_optimization.offload_param.device": device(all_offloaded),
        "zero_optimization.cpu_offload": Claim("deepspeed.offload", (optimizer_offloaded,)),
        "zero_optimization.cpu_offload_param": Claim("deepspeed.offload", (all_offloaded,)),
        "optimizer.params.lr": Claim("train.lr", (train.lr,)),
        "optimizer.params.weight_decay": Claim("train.weight_decay", (train.weight_decay,)),
        "scheduler.type": Claim("train.schedule", (SCHEDULERS.get(train.schedule),)),
        "scheduler.params.warmup_max_lr": Claim("train.lr", (train.lr,)),
    }
    if steps is not None:
        table["scheduler.params.total_num_steps"] = Claim("train.steps", (steps,))
        table["scheduler.params.warmup_num_steps"] = Claim("train.warmup", (warmup_steps(train, steps),))
    return table


def conflicts(key: str, value: Any, project: Project, claim: Claim | None) -> str | None:
    """Why `key` cannot be `value`, if it cannot."""
    said = f"is {json.dumps(value)}"
    if claim and value not in claim.allowed:
        current = project.value(claim.owner)
        implied = claim.allowed[0]
        follows = "" if implied in (current, None) else f", which makes it {json.dumps(implied)}"
        return f"{said}, but {project.where(claim.owner)} is {json.dumps(current)}{follows}"
    if key in _FIXED and value != _FIXED[key][0]:
        return f"{said}, but must be {json.dumps(_FIXED[key][0])}: {_FIXED[key][1]}"
    return None
