"""Decide whether a run fits in a machine's memory, and find the largest micro-batch that does."""

import math
from dataclasses import dataclass, replace
from typing import Any

from workbench.config.project import Project
from workbench.ds.plan import MAX_MICRO_BATCH_TOKENS, MIN_LIVE_PARAMETERS, Plan, make_plan, ranks_per_node
from workbench.ds.render import assemble
from workbench.dtypes import DTYPES
from workbench.hardware import Hardware
from workbench.memory.estimate import Estimate, estimate
from workbench.memory.gpu_peak import RUNTIME_BYTES, USABLE_FRACTION
from workbench.memory.groups import shared_group
from workbench.memory.long_context import can_tile
from workbench.memory.traffic import live_parameters
from workbench.memory.workload import Workload

GIB = 1 << 30
MIN_MICRO_BATCH_TOKENS = 256
"""The smallest token limit that `train.micro_batch_size: auto` gives a micro-batch."""
MAX_EVAL_COMPLETIONS = 128
_MAX_GROUP_IN_PROMPTS = 8
"""A micro-batch grows to at most this many times its prompt's length, since little is then left to save."""
_MAX_EVAL_TOKENS = {"cpu": 4096, "cuda": 65536}
"""By device, the most tokens in the prompts and completions that an evaluation generates at a time."""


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
    how a step is split, nor therefore its rounding. What spares traffic gets only the memory that
    those two leave, and so changes neither.

    All that is decided as if no prompt were shared, since the self-check may yet rule sharing out.
    """
    unshared = _fit_unshared(project, replace(plan, shared_tokens=0), workload, machine, zero)
    return _with_shared_prompts(unshared, workload, machine, zero)


def _with_shared_prompts(
    option: MemoryOption, workload: Workload, machine: Hardware, zero: dict[str, Any]
) -> MemoryOption:
    """Size the micro-batches in which a prompt is computed once for all its sampled completions.

    Where there is room, one grows to hold a whole group. Otherwise a prompt that nearly fills a micro-batch
    would be computed again for each completion.
    """
    project, plan = option.project, option.plan
    group = shared_group(workload, project.settings)
    if not (group and plan.pass_tokens):
        return option
    if plan.live_parameters != MIN_LIVE_PARAMETERS:
        zero = zero | {"stage3_max_live_parameters": plan.live_parameters}
    tokens = min(group.tokens, _MAX_GROUP_IN_PROMPTS * group.prompt)
    while tokens > max(plan.pass_tokens, workload.block_size):
        in_training = replace(plan, shared_tokens=tokens, eval_completions=0)
        if _has_room(_assess(project, in_training, workload, machine, zero), machine):
            break
        tokens = (group.prompt + tokens) // 2  # half as many completions
    step_tokens = math.ceil(project.settings.train.batch_size / plan.world_size) * group.tokens
    tokens = min(max(tokens, plan.pass_tokens), step_tokens)
    return _assess(project, replace(plan, shared_tokens=tokens), workload, machine, zero)


def _fit_unshared(
    project: Project, plan: Plan, workload: Workload, machine: Hardware, zero: dict[str, Any]
) -> MemoryOption:
    option = _fit_long_context(project, replace(plan, eval_completions=0), workload, machine, zero)
    reduces_once = option.plan.reduce_once or _may_reduce_once(option, workload, machine, zero)
    if project.settings.eval.metrics:
        option = _fit_evaluation(project, option.plan, workload, machine, zero)
    if reduces_once:
        return _assess(project, replace(option.plan, reduce_once=True), workload, machine, zero)
    return _with_prefetching(_with_gathering(option, workload, machine, zero), workload, machine, zero)


def _with_gathering(
    option: MemoryOption, workload: Workload, machine: Hardware, zero: dict[str, Any]
) -> MemoryOption:
    """Let ZeRO-3 gather the policy whole to sample, if there is room and the project's own limit allows."""
    project, plan = option.project, option.plan
    limit = float(zero.get("max_live_parameters", zero.get("stage3_max_live_parameters", math.inf)))
    is_allowed = limit == MIN_LIVE_PARAMETERS or limit >= workload.policy.counts.held
    if not (plan.zero_stage == 3 and is_allowed and (project.settings.spec.samples or plan.eval_completions)):
        return option
    gathered = _assess(project, replace(plan, gather_to_sample=True), workload, machine, zero)
    return gathered if _has_room(gathered, machine) else option


def _with_prefetching(
    option: MemoryOption, workload: Workload, machine: Hardware, zero: dict[str, Any]
) -> MemoryOption:
    """Size ZeRO-3's limit on gathered weights to the model, if there is room and the project sets none."""
    project, plan, key = option.project, option.plan, "stage3_max_live_parameters"
    gathers = plan.world_size > 1 or project.settings.deepspeed.offload == "all"
    if not (gathers and machine.gpu_memory and zero.get(key) == MIN_LIVE_PARAMETERS):
        return option
    limit = live_parameters(workload)
    sized = _assess(project, replace(plan, live_parameters=limit), workload, machine, zero | {key: limit})
    return sized if _has_room(sized, machine) else option


def _may_reduce_once(
    option: MemoryOption, workload: Workload, machine: Hardware, zero: dict[str, Any]
) -> bool:
    """Say whether `auto` lets each rank keep a whole sum of the gradients beside these micro-batches."""
    project, plan = option.project, option.plan
    is_wanted = project.settings.deepspeed.reduce_once == "auto" and option.estimate.micro_batches > 1
    if not (is_wanted and plan.shards_sums and machine.gpu_memory):
        return False
    return _has_room(_assess(project, replace(plan, reduce_once=True), workload, machine, zero), machine)


def _fit_evaluation(
    project: Project, plan: Plan, workload: Workload, machine: Hardware, zero: dict[str, Any]
) -> MemoryOption:
    length = workload.eval_prompt_tokens + project.settings.eval.max_new_tokens
    completions = max(1, min(_MAX_EVAL_TOKENS[plan.device] // length, MAX_EVAL_COMPLETIONS))
    while True:
        option = _assess(project, replace(plan, eval_completions=completions), workload, machine, zero)
        if _has_room(option, machine) or completions == 1:
            return option
        completions //= 2


def _fit_long_context(
    project: Project, plan: Plan, workload: Workload, machine: Hardware, zero: dict[str, Any]
) -> MemoryOption:
    """Fit the training. If no micro-batch is small enough, let `auto` tile the MLP, and then offload too."""
    train = project.settings.train
    if not train.gradient_checkpointing:
        return _fit_training(project, plan, workload, machine, zero)
    plan = replace(
        plan, tiled_mlp=train.tiled_mlp is True, offload_activations=train.offload_activations is True
    )
    option = _fit_training(project, plan, workload, machine, zero)
    if train.tiled_mlp == "auto" and can_tile(workload.policy) and _lacks_room(option, machine):
        plan = replace(plan, tiled_mlp=True)
        option = _fit_training(project, plan, workload, machine, zero)
    if train.offload_activations == "auto" and plan.device == "cuda" and _lacks_room(option, machine):
        option = _fit_training(project, replace(plan, offload_activations=True), workload, machine, zero)
    return option


def _lacks_room(option: MemoryOption, machine: Hardware) -> bool:
    """Say whether it is the activations that keep a rank from fitting on its device."""
    needs = option.estimate
    state = sum(needs.parts[part] for part in ("weights", "gradients", "optimizer"))
    fits = fits_device(option.plan, machine, needs.device_bytes)
    return not fits and fits_device(option.plan, machine, state)


def _fit_training(
    project: Project, plan: Plan, workload: Workload, machine: Hardware, zero: dict[str, Any]
) -> MemoryOption:
    if plan.pass_tokens is None:
        return _assess(project, plan, workload, machine, zero)
    plan = replace(plan, pass_tokens=MAX_MICRO_BATCH_TOKENS[plan.device])
    while True:
        option = _assess(project, plan, workload, machine, zero)
        smaller = _halved(option)
        if _has_room(option, machine) or smaller is None:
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


def _has_room(option: MemoryOption, machine: Hardware) -> bool:
    """Say whether an automatic batch may be this large: its parts fit even if all were there at once.

    That leaves room for data that is split otherwise than the plan assumes. A GPU's host has no say, since no
    smaller batch would spare it anything.
    """
    if option.plan.device == "cpu":
        return option.fits
    needs = option.estimate
    return fits_device(option.plan, machine, max(needs.device_bytes, sum(needs.summed_parts.values())))


def _halved(option: MemoryOption) -> Plan | None:
    """Return the next smaller plan to try, or None if there is none."""
    plan = option.plan
    is_sampling_peak = option.estimate.parts["rollouts"] or option.estimate.summed_parts["rollouts"]
    if is_sampling_peak and plan.micro_batch_size > 1:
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
    needs = estimate(workload, project.settings, plan, zero, machine)
    local_ranks = min(plan.world_size, ranks_per_node(project, machine))
    host_runtime = local_ranks * RUNTIME_BYTES
    if plan.device == "cpu":
        fits = _fits_in(machine.host_memory, local_ranks * needs.device_bytes + host_runtime)
        return MemoryOption(project, plan, needs, host_bytes=0, fits=fits)

    # The first rank holds the model or adapter in host memory to save it.
    host_bytes = local_ranks * needs.offloaded_bytes + needs.model_bytes
    host_bytes = max(host_bytes, _loading_bytes(workload, plan, machine, local_ranks))
    fits_gpu = _fits_in(machine.gpu_memory, needs.device_bytes + RUNTIME_BYTES)
    fits_host = _fits_in(machine.host_memory, host_bytes + host_runtime)
    return MemoryOption(project, plan, needs, host_bytes, fits=fits_gpu and fits_host)


def _loading_bytes(workload: Workload, plan: Plan, machine: Hardware, local_ranks: int) -> int:
    """Return the host memory in which a node's ranks load the policy, before it goes to their GPUs."""
    policy = workload.policy
    size = policy.base_parameters * DTYPES[plan.dtype].bytes
    if plan.zero_stage == 3:
        return size
    if policy.base_4bit:  # each weight goes straight to the GPU
        return 0
    # Weights in the run's dtype are mapped from their files, whose pages the ranks share.
    is_mapped = policy.stored_dtype in (None, plan.dtype) and not policy.stored_format
    # Where the GPU has no room for DeepSpeed's flat copy of the trained weights, each rank makes two here.
    trained = workload.trained_parameters * DTYPES[plan.dtype].bytes
    flattening = 0 if not plan.zero_stage or fits_device(plan, machine, 2 * trained) else 2 * trained
    return max(size if is_mapped else local_ranks * size, local_ranks * flattening)


def fits_device(plan: Plan, machine: Hardware, rank_bytes: int) -> bool:
    """Say whether each rank's `rank_bytes` fit in its GPU or, on a CPU, all of them in host memory."""
    if plan.device == "cpu":
        return _fits_in(machine.host_memory, plan.world_size * (rank_bytes + RUNTIME_BYTES))
    return _fits_in(machine.gpu_memory, rank_bytes + RUNTIME_BYTES)


def _fits_in(total_memory: int, needed: int) -> bool:
    """Say whether `needed` bytes fit. A total of 0 is unknown, and anything is assumed to fit in it."""
    return not total_memory or needed <= USABLE_FRACTION * total_memory
