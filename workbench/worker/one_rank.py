"""Spares a run of one rank the copies that ZeRO makes in order to send gradients to other ranks."""

from typing import Any

import torch
import torch.distributed as dist


def add_gradients_directly(optimizer: Any) -> None:
    """On one rank in 16 bits, add each gradient straight to ZeRO's fp32 sum.

    Stages 1 and 2 would copy it to a bucket, divide it by one, convert it, reduce it over one rank and copy
    it back. The sum is the same, bit for bit.
    """
    has_fp32_sum = getattr(optimizer, "_use_compact_grad_partition_buffer", None)
    if dist.get_world_size() > 1 or has_fp32_sum is None or optimizer.cpu_offload:
        return
    if not all(map(has_fp32_sum, range(len(optimizer.bit16_groups)))):  # as in fp32, or with Muon
        return

    def add(parameter: torch.Tensor, group: int) -> None:
        optimizer.setup_buckets()  # the end of a backward pass expects them
        if parameter.grad is None:
            return
        start = int(optimizer.grad_partition_insertion_offset[group][0][optimizer.get_param_id(parameter)])
        total = optimizer._get_compact_grad_partition_buffer(group).flat_partition
        total[start : start + parameter.numel()].add_(parameter.grad.flatten())
        parameter.grad = None

    optimizer.process_gradients = add
