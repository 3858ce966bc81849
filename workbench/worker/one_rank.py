"""Spares a run of one rank the copies that ZeRO's stages 1 and 2 make in order to share work among ranks.

The results stay the same, bit for bit, and so does the layout of a checkpoint.
"""

from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.zero.stage_1_and_2 import GradPartitionBufferGroup

from workbench.nn.allocator import zeroed_sum
from workbench.nn.shards import chunks


def _holds_everything(optimizer: Any) -> bool:
    """Whether this is stage 1 or 2 with a single shard, which lies on the device of the weights."""
    is_stage_1_or_2 = hasattr(optimizer, "bit16_groups")
    return is_stage_1_or_2 and dist.get_world_size() == 1 and not optimizer.cpu_offload


def step_weights_in_place(optimizer: Any) -> None:
    """On one rank in fp32, let the weights be their own master weights. DeepSpeed would step a copy."""
    if not _holds_everything(optimizer) or optimizer.dtype != torch.float32:
        return
    masters = optimizer.single_partition_of_fp32_groups
    for master, weights in zip(masters, optimizer.bit16_groups_flat, strict=True):
        master.data = weights
    optimizer._link_all_hp_params()  # each parameter holds a view of its master, which would keep the copy


def add_to_sum(total: torch.Tensor, gradient: torch.Tensor) -> None:
    """Add a flat gradient to its fp32 sum."""
    if gradient.is_cuda or gradient.dtype == total.dtype:
        total.add_(gradient)
        return
    for part, addend in zip(chunks(total), chunks(gradient), strict=True):
        part.add_(addend)  # a CPU first copies all of `addend` to fp32


def add_gradients_directly(optimizer: Any) -> bool:
    """On one rank, add each gradient straight to the flat fp32 sum that is stepped. Return whether it does.

    Stages 1 and 2 would copy it to a bucket, divide it by one, convert it, reduce it over one rank and copy
    it back. In fp32 they would then copy all gradients twice more, to lay them end to end.
    """
    if not _holds_everything(optimizer):
        return False
    if {optimizer.gradient_accumulation_dtype, optimizer.communication_data_type} != {torch.float32}:
        return False
    if any(map(optimizer._is_muon_group, optimizer.bit16_groups)):  # Muon's update is made in the reduction
        return False

    def part_of(total: torch.Tensor, parameter: torch.Tensor, group: int) -> torch.Tensor:
        start = int(optimizer.grad_partition_insertion_offset[group][0][optimizer.get_param_id(parameter)])
        return total[start : start + parameter.numel()]

    untouched: dict[int, set[int]] = {}  # by group, the ids of the parameters whose sum is still zero

    def new_sum(group: int) -> Any:
        untouched[group] = set(map(id, optimizer.params_in_partition[group]))
        weights = optimizer.bit16_groups_flat[group]
        if weights.device.type == "cpu":
            total = zeroed_sum(weights, len(weights))
        else:
            total = torch.zeros_like(weights, dtype=torch.float32)
        parts = [part_of(total, each, group).view_as(each) for each in optimizer.params_in_partition[group]]
        return GradPartitionBufferGroup(parts, total)

    def add(parameter: torch.Tensor, group: int) -> None:
        optimizer.setup_buckets()  # the end of a backward pass expects them, though they are empty
        if parameter.grad is None:
            return
        total = optimizer._get_compact_grad_partition_buffer(group).flat_partition
        part, gradient = part_of(total, parameter, group), parameter.grad.flatten()
        if id(parameter) in untouched[group]:  # reading new pages before writing them would fault twice
            untouched[group].remove(id(parameter))
            part.copy_(gradient)
        else:
            add_to_sum(part, gradient)
        parameter.grad = None

    optimizer._use_compact_grad_partition_buffer = lambda group: True  # DeepSpeed says so only in 16 bits
    optimizer._build_compact_grad_partition_buffer = new_sum
    optimizer.reduce_bucket_size = 1  # DeepSpeed divides by it
    optimizer.process_gradients = add
    return True
