"""Estimate what a rank sends to the others in a step, and what that costs beside its arithmetic.

The symbols are those of `estimate.py`. Round a ring, a gather or a reduce-scatter sends (N - 1) / N of its
tensor, and an all-reduce twice as much.
"""

import math

from workbench.config.schema import Settings
from workbench.ds.plan import Plan
from workbench.dtypes import DTYPES
from workbench.memory.groups import shared_group
from workbench.memory.workload import FP32_BYTES, REUSE_DISTANCE, Network, Workload

_OPERATIONS_PER_SENT_BYTE = 2000
"""What a GPU could compute while it sends a byte: 150 TFLOP/s against 75 GB/s. This is assumed, and lies
between NVLink and PCIe."""


def sent_bytes(workload: Workload, settings: Settings, plan: Plan, micro_batches: int) -> int:
    """Return the bytes that a rank sends in a step, if each update has this many micro-batches."""
    dtype_bytes, trained = DTYPES[plan.dtype].bytes, workload.trained_parameters
    gradients = FP32_BYTES * trained
    once = 0  # in a step, however many updates it has
    if plan.zero_stage == 3:
        networks = workload.networks
        gathered = sum(each.counts.held + _gathered_again(each) for each in networks if each.is_trained)
        update = micro_batches * (gradients + dtype_bytes * gathered)
        once = micro_batches * dtype_bytes * sum(each.counts.held for each in networks if not each.is_trained)
        once += dtype_bytes * workload.policy.counts.held * _gathers_to_sample(settings, plan)
    else:
        reductions = micro_batches if plan.zero_stage == 2 and not plan.reduce_once else 1
        new_weights = dtype_bytes * trained if plan.zero_stage else 0
        update = reductions * 2 * gradients + new_weights
    return round((once + _updates(settings) * update) * (plan.world_size - 1) / plan.world_size)


def _updates(settings: Settings) -> int:
    return settings.rollouts.epochs if settings.rollouts else 1


def _gathers_to_sample(settings: Settings, plan: Plan) -> int:
    """Count how often ZeRO-3 gathers the policy for a step's completions, if each runs to its limit."""
    if not settings.sampling:
        return 0
    return 1 if plan.gather_to_sample else plan.accumulation_steps * settings.sampling.max_new_tokens


def _gathered_again(network: Network) -> int:
    """Count the weights that the backward pass gathers: all but those that stay from the forward pass."""
    return max(network.counts.held - max(REUSE_DISTANCE // 2, network.shape.embedding), 0)


def live_parameters(workload: Workload) -> int:
    """Return a limit on ZeRO-3's gathered weights under which it can always prefetch the next ones.

    It prefetches only while it holds fewer than the limit, and counts those that it keeps for the backward
    pass. So the limit is that many, and a layer more.
    """
    return REUSE_DISTANCE // 2 + max(network.shape.layer_parameters for network in workload.networks)


def sending_time(sent: int, workload: Workload, settings: Settings, plan: Plan) -> float:
    """Return the time of sending `sent` bytes, as a multiple of the time of a step's matrix products."""
    if plan.device == "cpu":  # its arithmetic is so slow that nothing else counts
        return 0
    examples = math.ceil(settings.train.batch_size / plan.world_size)
    tokens = examples * settings.spec.sequences_per_example(settings) * workload.block_size
    if plan.shared_tokens and (group := shared_group(workload, settings)):
        tokens = examples * group.tokens
    per_token = 0.0
    for network in workload.networks:
        # A product takes two operations a weight. The backward pass has one for the input's gradient, and
        # another for the weight's unless that is frozen under an adapter.
        products = _updates(settings) * (2 if network.lora_rank else 3) if network.is_trained else 1
        per_token += 2 * products * _weights_per_token(network)
    return sent * _OPERATIONS_PER_SENT_BYTE / (tokens * per_token)


def _weights_per_token(network: Network) -> int:
    shape = network.shape
    expert = sum(linear.inputs * linear.outputs for linear in shape.expert_linears)
    return shape.parameters - (shape.experts - shape.experts_per_token) * expert
