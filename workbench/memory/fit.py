"""Whether a run fits in memory, and the largest passes that do."""

import math
from dataclasses import dataclass, replace
from typing import Any

from workbench.config.project import Project
from workbench.ds.plan import AUTO_PASS_TOKENS, Plan, make_plan
from workbench.ds.render import assemble
from workbench.dtypes import DTYPES
from workbench.hardware import Hardware
from workbench.memory.estimate import Estimate, estimate
from workbench.memory.workload import Workload

GIB = 1 << 30
RUNTIME = GIB // 2
"""Each rank's own libraries in host memory, and again its CUDA context."""
USABLE = 0.9
"""The rest is lost to fragmentation."""
FEWEST_TOKENS = 256


@dataclass(frozen=True)
class Option:
    project: Project
    plan: Plan
    estimate: Estimate
    host_bytes: int
    """On one node, beside its GPUs. 0 on a CPU, where the device's memory is the host's."""
    fits: bool
    is_allowed: bool = True
    """False if the project's template or overrides contradict it."""


def _option(project: Project, plan: Plan, workload: Workload, machine: Hardware, zero: Any) -> Option:
    found = estimate(workload, project.settings, plan, zero)
    nproc = project.settings.launch.nproc
    on_node = min(plan.world_size, max(len(machine.gpus), 1) if nproc == "auto" else nproc)
    if plan.device == "cpu":
        host, on_host, fits = 0, on_node * found.device_bytes, True
    else:
        # Below stage 3 each rank loads the whole model here first; at 3, one rank gathers it to save.
        whole = workload.networks[0].base * DTYPES[plan.dtype].bytes
        held = on_node * found.offloaded
        on_host = host = held + whole if plan.zero_stage == 3 else max(held, on_node * whole)
        fits = not machine.gpu_memory or found.device_bytes + RUNTIME <= USABLE * machine.gpu_memory
    host_fits = not machine.host_memory or on_host + on_node * RUNTIME <= USABLE * machine.host_memory
    return Option(project, plan, found, host, fits and host_fits)


def fit(project: Project, plan: Plan, workload: Workload, machine: Hardware, zero: dict[str, Any]) -> Option:
    """With `micro_batch_size: auto` decided. It goes by total memory, so a resumed run splits steps alike."""
    option = _option(project, plan, workload, machine, zero)
    if plan.pass_tokens is None:
        return option
    plan = replace(plan, pass_tokens=AUTO_PASS_TOKENS[plan.device])
    per_rank = math.ceil(project.settings.train.batch_size / plan.world_size)
    while not (option := _option(project, plan, workload, machine, zero)).fits:
        if option.estimate.device["rollouts"] and plan.micro_batch_size > 1:  # fewer prompts at a time
            micro = math.ceil(plan.micro_batch_size / 2)
            plan = replace(plan, micro_batch_size=micro, accumulation_steps=math.ceil(per_rank / micro))
        elif plan.pass_tokens and plan.pass_tokens > FEWEST_TOKENS:
            plan = replace(plan, pass_tokens=plan.pass_tokens // 2)
        else:
            break
    return option


def option_for(project: Project, workload: Workload, machine: Hardware, nodes: int = 1) -> Option:
    plan = make_plan(project, machine, nodes)[0]
    config, findings = assemble(project, plan, hidden_size=lambda: workload.networks[0].shape.hidden)
    if any(finding.level == "error" for finding in findings):
        plain = project.changed({"deepspeed.template": None, "deepspeed.overrides": {}})
        return replace(option_for(plain, workload, machine, nodes), project=project, is_allowed=False)
    return fit(project, plan, workload, machine, config["zero_optimization"])
