"""The memory that a run needs at its peak. docs/memory.md gives the sums."""

import math
from dataclasses import dataclass
from typing import Any

from workbench.config.schema import Settings
from workbench.ds.plan import Plan
from workbench.dtypes import DTYPES
from workbench.memory.workload import Workload

_UNSHARDED_BUCKET = 5e8
_CPU_KERNELS = 64 << 20
"""The parts of torch's libraries that are read in only once training starts. peft takes as much again."""
_ADAPTER_HOLES = 1.6
"""An adapter's freed outputs leave holes that glibc does not fill: this many for each, as measured."""


@dataclass(frozen=True)
class Estimate:
    device: dict[str, int]
    """One rank's bytes by part, on its GPU or, with none, in the machine's memory."""
    offloaded: int
    """One rank's bytes in host memory, beside a GPU."""
    checkpoint: int
    pass_tokens: int

    @property
    def device_bytes(self) -> int:
        return sum(self.device.values())


def _sequences_per_example(settings: Settings) -> int:
    return {"reward": 2, "dpo": 2, "grpo": settings.grpo.group_size}.get(settings.objective, 1)


def _tokens(workload: Workload, settings: Settings, plan: Plan) -> tuple[int, int]:
    """The most in one forward pass, and in one rank's step, were every example as long as the longest."""
    sequences = _sequences_per_example(settings)
    smallest = workload.block_size * (1 if settings.rollouts else sequences)  # a pair is never split
    on_rank = math.ceil(settings.train.batch_size / plan.world_size) * sequences * workload.block_size
    if plan.pass_tokens is None:
        return plan.micro_batch_size * smallest, on_rank
    return min(on_rank, max(plan.pass_tokens, smallest)), on_rank


def _gradient_bytes(plan: Plan, has_several_passes: bool) -> float:
    """For each trained parameter, during a backward pass. They are summed in fp32."""
    width = DTYPES[plan.dtype].bytes
    if plan.zero_stage < 2:
        return 4 + (width if width < 4 else 0)
    # In fp32, ZeRO-2 holds a pass's gradients beside the sum of the earlier ones.
    return (8 if plan.zero_stage == 2 and width == 4 and has_several_passes else 4) / plan.world_size


def _activation_bytes(workload: Workload, settings: Settings, plan: Plan, tokens: int) -> float:
    width, train, total = DTYPES[plan.dtype].bytes, settings.train, 0.0
    for network in workload.networks:
        shape = network.shape
        layer = network.layer_bytes(width, workload.block_size * (train.attention == "eager"))
        if not network.is_packed:
            layer += width * workload.block_size  # its row of the mask
        if plan.device == "cpu":
            layer += _ADAPTER_HOLES * width * sum(x.outputs for x in network.adapted) / shape.layers
        if network.is_trained:
            kept = width * shape.hidden if train.gradient_checkpointing else layer
            total += shape.layers * kept + layer  # one more, for the layer that is being worked on
    return tokens * total


def _rollout_bytes(workload: Workload, settings: Settings, plan: Plan) -> float:
    """The cache of keys and values, and what reading the prompts and drawing a token take."""
    if not settings.rollouts:
        return 0
    actor, width = workload.networks[0], DTYPES[plan.dtype].bytes
    shape, answers = actor.shape, plan.micro_batch_size * _sequences_per_example(settings)
    cache = answers * workload.block_size * 2 * shape.key_width * width * (shape.layers + 1)
    prompts = plan.micro_batch_size * workload.block_size * actor.layer_bytes(width, 0)
    return cache + prompts + answers * shape.vocabulary * 20


def _bucket_bytes(workload: Workload, plan: Plan, zero: dict[str, Any]) -> float:
    """Of the fp32 bucket in which gradients are reduced."""
    size = float(zero.get("reduce_bucket_size", 0)) if plan.zero_stage else _UNSHARDED_BUCKET
    is_lazy = plan.device == "cpu" or not plan.zero_stage  # pages that are never written take no memory
    return 4 * (min(size, workload.trained) if is_lazy else size)


def _reducing_bytes(workload: Workload, plan: Plan, zero: dict[str, Any]) -> float:
    """The bucket with its copies, and the largest gradient before it is cut up."""
    actor = workload.networks[0]
    copies = 2 if plan.zero_stage else 1
    copies += plan.zero_stage in (1, 2) and zero.get("overlap_comm") is True
    largest = 0 if actor.rank or not plan.zero_stage else actor.shape.embedding
    return copies * _bucket_bytes(workload, plan, zero) + 4 * largest


def _gathered_bytes(workload: Workload, settings: Settings, plan: Plan, zero: dict[str, Any]) -> float:
    """ZeRO-3 keeps whole the weights that the backward pass will reach within the reuse distance."""
    if plan.zero_stage < 3 or (plan.world_size == 1 and settings.deepspeed.offload != "all"):
        return 0
    actor = workload.networks[0]
    distance = float(zero.get("stage3_max_reuse_distance", zero.get("max_reuse_distance", 1e9)))
    return DTYPES[plan.dtype].bytes * min(actor.base, distance / 2 + actor.shape.embedding)


def estimate(workload: Workload, settings: Settings, plan: Plan, zero: dict[str, Any]) -> Estimate:
    """`zero` is the rendered zero_optimization."""
    width, ranks, stage = DTYPES[plan.dtype].bytes, plan.world_size, plan.zero_stage
    actor, trained, offload = workload.networks[0], workload.trained, settings.deepspeed.offload
    tokens, on_rank = _tokens(workload, settings, plan)
    weights = trained * width + sum(network.frozen_bytes(width) for network in workload.networks)
    averages = 4 * actor.trained * (settings.objective == "ppo" and settings.ppo.ema_decay > 0)
    optimizer = trained * (12 if stage else 8)  # Adam's two moments, and under ZeRO a master copy
    share = 4 * trained / ranks if stage else 0  # this rank's gradients, of which the step makes a flat copy
    parts = {
        "weights": weights / ranks if stage == 3 else weights,
        "gradients": trained * _gradient_bytes(plan, tokens < on_rank),
        "optimizer": optimizer / ranks if stage else optimizer,
        "activations": _activation_bytes(workload, settings, plan, tokens),
        "logits": actor.logit_bytes(tokens, plan.device),
    }
    stepping = share if stage < 2 else 2 * share - parts["gradients"]
    lasting, offloaded = _gathered_bytes(workload, settings, plan, zero) + averages / ranks, 0.0
    if plan.device == "cpu":
        # The allocator keeps what the passes freed, and an offload only adds its copies.
        stepping += _bucket_bytes(workload, plan, zero)
        lasting += _CPU_KERNELS * (2 if actor.rank else 1) + 2 * share * (offload != "none")
    elif offload == "none":
        stepping -= parts["activations"]
    else:
        moved = ["optimizer", *["weights"] * (offload == "all")]
        offloaded, stepping = 2 * share + sum(parts[name] for name in moved), 0
        parts |= dict.fromkeys([*moved, *["gradients"] * (stage > 1)], 0)
    # These two come and go at other moments than a pass's own memory, so only what they add to it counts.
    passing = parts["activations"] + parts["logits"]
    parts["rollouts"] = max(_rollout_bytes(workload, settings, plan) - passing, 0)
    reducing = _reducing_bytes(workload, plan, zero)
    if plan.device == "cpu":  # nothing is handed back, and a large block seldom fits the holes of the others
        briefly = reducing + stepping
    else:
        briefly = max(reducing, stepping) - parts["logits"] - parts["rollouts"]
    parts["buffers"] = lasting + max(briefly, 0)
    checkpoint = optimizer + averages + (trained * width if stage < 3 else 0)
    return Estimate({name: round(size) for name, size in parts.items()}, round(offloaded), checkpoint, tokens)
