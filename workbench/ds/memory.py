"""The memory that a run needs at its peak. docs/memory.md gives the sums, and how near they come."""

import math
from dataclasses import dataclass
from typing import Any

from workbench.config.schema import Settings
from workbench.ds.plan import Plan
from workbench.ds.workload import Workload
from workbench.dtypes import DTYPES

PARTS = ("weights", "gradients", "optimizer", "activations", "logits", "rollouts", "buffers")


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


def sequences_per_example(settings: Settings) -> int:
    return {"reward": 2, "dpo": 2, "grpo": settings.grpo.group_size}.get(settings.objective, 1)


def _pass_tokens(workload: Workload, settings: Settings, plan: Plan) -> int:
    """The most in one forward pass, were every example as long as the longest."""
    sequences = sequences_per_example(settings)
    smallest = workload.block_size * (1 if settings.rollouts else sequences)  # a pair is never split
    if plan.pass_tokens is None:
        return plan.micro_batch_size * smallest
    on_rank = math.ceil(settings.train.batch_size / plan.world_size) * sequences * workload.block_size
    return min(on_rank, max(plan.pass_tokens, smallest))


def _gradient_bytes(plan: Plan, width: int) -> float:
    """For each trained parameter. They are summed in fp32, and ZeRO makes a flat copy for the step."""
    share = 4 / plan.world_size
    if plan.zero_stage == 0:
        return 4
    if plan.zero_stage == 1:
        return 4 + (width if width < 4 else 0) + share
    return 2 * share


def _activation_bytes(workload: Workload, settings: Settings, plan: Plan, tokens: int) -> float:
    width, train, total = DTYPES[plan.dtype].bytes, settings.train, 0.0
    for network in workload.networks:
        shape = network.shape
        layer = network.layer_bytes(width, workload.block_size * (train.attention == "eager"))
        if not network.is_packed:
            layer += width * workload.block_size  # its row of the mask
        if network.is_trained:
            kept = width * shape.hidden if train.gradient_checkpointing else layer
            total += shape.layers * kept + layer  # one more, for the layer that is being worked on
    return tokens * total


def _rollout_bytes(workload: Workload, settings: Settings, plan: Plan) -> float:
    """The cache of keys and values, and what reading the prompts and drawing a token take."""
    if not settings.rollouts:
        return 0
    actor, width = workload.networks[0], DTYPES[plan.dtype].bytes
    shape, answers = actor.shape, plan.micro_batch_size * sequences_per_example(settings)
    cache = answers * workload.block_size * 2 * shape.key_width * width * (shape.layers + 1)
    prompts = plan.micro_batch_size * workload.block_size * actor.layer_bytes(width, 0)
    return cache + prompts + answers * shape.vocabulary * 20


def _buffer_bytes(workload: Workload, plan: Plan, zero: dict[str, Any]) -> float:
    """The bucket that gradients are reduced in, and under ZeRO-3 the weights that are gathered."""
    if plan.zero_stage == 0:
        return 0
    width, actor = DTYPES[plan.dtype].bytes, workload.networks[0]
    trained = sum(network.trained for network in workload.networks)
    largest = max(actor.shape.embedding, (actor.base - actor.shape.embedding) / actor.shape.layers / 3)
    bucket = float(zero.get("reduce_bucket_size", 0))
    if plan.device == "cpu":  # pages that are never written take no memory
        bucket = min(bucket, trained)
    total = width * bucket * (2 if zero.get("overlap_comm") else 1) + (0 if actor.rank else 4 * largest)
    if plan.zero_stage == 3:
        live = float(zero.get("stage3_max_live_parameters", zero.get("max_live_parameters", 0)))
        total += width * (largest + min(live, actor.base))
    return total


def estimate(workload: Workload, settings: Settings, plan: Plan, zero: dict[str, Any]) -> Estimate:
    """`zero` is the rendered zero_optimization."""
    width, ranks, stage = DTYPES[plan.dtype].bytes, plan.world_size, plan.zero_stage
    actor, tokens = workload.networks[0], _pass_tokens(workload, settings, plan)
    trained = sum(network.trained for network in workload.networks)
    weights = trained * width + sum(network.frozen_bytes(width) for network in workload.networks)
    averages = 4 * actor.trained * (settings.objective == "ppo" and settings.ppo.ema_decay > 0)
    optimizer = trained * (12 if stage else 8)  # Adam's two moments, and under ZeRO a master copy
    parts = {
        "weights": weights / ranks if stage == 3 else weights,
        "gradients": trained * _gradient_bytes(plan, width),
        "optimizer": optimizer / ranks if stage else optimizer,
        "activations": _activation_bytes(workload, settings, plan, tokens),
        "logits": actor.logit_bytes(tokens, plan.device),
        "rollouts": _rollout_bytes(workload, settings, plan),
        "buffers": _buffer_bytes(workload, plan, zero) + averages / ranks,
    }
    if settings.rollouts:  # the cache is gone before the first forward pass
        parts["rollouts"] = max(parts["rollouts"] - parts["activations"] - parts["logits"], 0)
    offloaded = 0.0
    if plan.device == "cuda" and settings.deepspeed.offload != "none":
        moved = {"optimizer": parts["optimizer"], "gradients": trained * 8 / ranks}
        moved |= {"weights": parts["weights"]} if settings.deepspeed.offload == "all" else {}
        parts |= {name: max(parts[name] - size, 0) for name, size in moved.items()}
        offloaded = sum(moved.values())
    checkpoint = optimizer + averages + (trained * width if stage < 3 else 0)
    return Estimate({name: round(parts[name]) for name in PARTS}, round(offloaded), checkpoint, tokens)
