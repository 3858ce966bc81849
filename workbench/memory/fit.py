"""Decide whether a run fits in a machine's memory, and find the largest micro-batch that does."""

import math
from dataclasses import dataclass, replace
from typing import Any

from workbench.config.project import Project
from workbench.ds.plan import MAX_MICRO_BATCH_TOKENS, Plan, make_plan, ranks_per_node
from workbench.ds.render import assemble
from workbench.dtypes import DTYPES
from workbench.hardware import Hardware
from workbench.memory.estimate import Estimate, estimate
from workbench.memory.workload import Workload

GIB = 1 << 30
MIN_MICRO_BATCH_TOKENS = 256
"""The smallest token limit that `train.micro_batch_size: auto` gives a micro-batch."""
MAX_EVAL_COMPLETIONS = 128
_MAX_EVAL_TOKENS = {"cpu": 4096, "cuda": 65536}
"""By device, the most tokens in the prompts and completions that an evaluation generates at a time."""
_RUNTIME_BYTES = GIB // 2
"""Set aside for each rank: for its libraries in host memory, and again for its CUDA context on a GPU."""
_USABLE_FRACTION = 0.9
"""The rest of the memory is assumed to be lost to fragmentation."""


@dataclass(frozen=True)
class MemoryOption:
    """One choice of settings, with the memory that it needs on one machine."""

    project: Project
    plan: Plan
    estimate: Estimate
    host_bytes: int
    """The host memory that one node needs beside its GPUs. 0 on a CPU, where `estimate` covers it."""
    fits: bool
    is_allowed: bool = True
    """False if the project's DeepSpeed template or overrides contradict these settings."""


def fit(
    project: Project, plan: Plan, workload: Workload, machine: Hardware, zero: dict[str, Any]
) -> MemoryOption:
    """Estimate a plan's memory, and under `train.micro_batch_size: auto` halve its micro-batch until it fits.

    `zero` is the `zero_optimization` section of DeepSpeed's JSON; nothing is rendered here. If nothing fits,
    the result is the smallest plan. The choice depends on the machine's total memory, not on what is free,
    so that a resumed run splits its steps as before.

    The batches of `eval.metrics` are sized last, to the memory that is left. So adding a metric never changes
    how a step is split, nor therefore its rounding.
    """
    settings = project.settings
    option = _fit_training(project, replace(plan, eval_completions=0), workload, machine, zero)
    if not settings.eval.metrics:
        return option
    length = workload.eval_prompt_tokens + settings.eval.max_new_tokens
    completions = max(1, min(_MAX_EVAL_TOKENS[plan.device] // length, MAX_EVAL_COMPLETIONS))
    while True:
        option = _assess(project, replace(option.plan, eval_completions=completions), workload, machine, zero)
        if option.fits or completions == 1:
            return option
        completions //= 2


def _fit_training(
    project: Project, plan: Plan, workload: Workload, machine: Hardware, zero: dict[str, Any]
) -> MemoryOption:
    if plan.pass_tokens is None:
        return _assess(project, plan, workload, machine, zero)
    plan = replace(plan, pass_tokens=MAX_MICRO_BATCH_TOKENS[plan.device])
    while True:
        option = _assess(project, plan, workload, machine, zero)
        smaller = _halved(option)
        if option.fits or smaller is None:
            return option
        plan = smaller


def option_for(project: Project, workload: Workload, machine: Hardware, nodes: int = 1) -> MemoryOption:
    """Plan and render a project as `wb train` would on `nodes` such machines, and `fit` it.

    The whole JSON is rendered because the project's template and overrides can do two things: set the bucket
    sizes that the estimate reads, and contradict the ZeRO stage or offload that is being tried.
    """
    plan, _ = make_plan(project, machine, nodes)
    config, findings = assemble(project, plan, hidden_size=lambda: workload.policy.shape.hidden)
    if any(finding.level == "error" for finding in findings):
        # The option is still shown, with the sizes that the built-in template alone would give it.
        built_in_only = project.changed({"deepspeed.template": None, "deepspeed.overrides": {}})
        return replace(option_for(built_in_only, workload, machine, nodes), project=project, is_allowed=False)
    return fit(project, plan, workload, machine, config["zero_optimization"])


def _halved(option: MemoryOption) -> Plan | None:
    """Return the next smaller plan to try, or None if there is none."""
    plan = option.plan
    if option.estimate.parts["rollouts"] and plan.micro_batch_size > 1:
        # Sampling sets the peak, so sample for fewer prompts at a time.
        prompts = math.ceil(plan.micro_batch_size / 2)
        examples_per_rank = math.ceil(option.project.settings.train.batch_size / plan.world_size)
        return replace(
            plan, micro_batch_size=prompts, accumulation_steps=math.ceil(examples_per_rank / prompts)
        )
    if plan.pass_tokens and plan.pass_tokens > MIN_MICRO_BATCH_TOKENS:
        return replace(plan, pass_tokens=plan.pass_tokens // 2)
    return None


def _assess(
    project: Project, plan: Plan, workload: Workload, machine: Hardware, zero: dict[str, Any]
) -> MemoryOption:
    """Compare one plan's estimate with the machine's GPU and host memory."""
    needs = estimate(workload, project.settings, plan, zero)
    local_ranks = min(plan.world_size, ranks_per_node(project, machine))
    host_runtime = local_ranks * _RUNTIME_BYTES
    if plan.device == "cpu":
        fits = _fits_in(machine.host_memory, local_ranks * needs.device_bytes + host_runtime)
        return MemoryOption(project, plan, needs, host_bytes=0, fits=fits)

    unsharded_policy = workload.policy.base_parameters * DTYPES[plan.dtype].bytes
    offloaded = local_ranks * needs.offloaded_bytes
    if plan.zero_stage == 3:  # one rank gathers the model in host memory to save it
        host_bytes = offloaded + unsharded_policy
    else:  # each rank loads the model into host memory first, before anything is offloaded
        host_bytes = max(offloaded, local_ranks * unsharded_policy)
    fits_gpu = _fits_in(machine.gpu_memory, needs.device_bytes + _RUNTIME_BYTES)
    fits_host = _fits_in(machine.host_memory, host_bytes + host_runtime)
    return MemoryOption(project, plan, needs, host_bytes, fits=fits_gpu and fits_host)


def fits_device(plan: Plan, machine: Hardware, rank_bytes: int) -> bool:
    """Say whether each rank's `rank_bytes` fit in its GPU or, on a CPU, all of them in host memory."""
    if plan.device == "cpu":
        return _fits_in(machine.host_memory, plan.world_size * (rank_bytes + _RUNTIME_BYTES))
    return _fits_in(machine.gpu_memory, rank_bytes + _RUNTIME_BYTES)


def _fits_in(total_memory: int, needed: int) -> bool:
    """Say whether `needed` bytes fit. A total of 0 is unknown, and anything is assumed to fit in it."""
    return not total_memory or needed <= _USABLE_FRACTION * total_memory
