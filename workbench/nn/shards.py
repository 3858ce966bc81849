"""Finds the part of each parameter that this rank is responsible for.

It works under any ZeRO stage, under FSDP and in a single process, and does not import DeepSpeed.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

CHUNK = {"cpu": 1 << 16, "cuda": 1 << 24}
"""By device: how many elements to work on at a time, to fit a CPU's cache or a GPU's spare memory."""


def rank_and_world() -> tuple[int, int]:
    """Return this process's rank and the number of ranks: (0, 1) outside a process group."""
    if not dist.is_initialized():
        return 0, 1
    return dist.get_rank(), dist.get_world_size()


def exchange_device() -> torch.device:
    """Return the device that a tensor must be on to be sent to the other ranks."""
    if not dist.is_initialized() or "gloo" in dist.get_backend():
        return torch.device("cpu")
    return torch.accelerator.current_accelerator() or torch.device("cpu")


def shape_of(parameter: torch.Tensor) -> torch.Size:
    """Return a parameter's unsharded shape. Under ZeRO-3 its own `shape` is empty."""
    return getattr(parameter, "ds_shape", parameter.shape)


def chunks(flat: torch.Tensor) -> Sequence[torch.Tensor]:
    """Split a 1-D tensor into views that are small enough to copy to float64."""
    return flat.split(CHUNK.get(flat.device.type, CHUNK["cuda"]))


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of the flattened tensor, without padding.

    The ranks' parts cover the tensor exactly once, even where every rank holds a full copy.
    """
    rank, world_size = rank_and_world()
    count = shape_of(tensor).numel()
    size = math.ceil(count / world_size)
    if (padded := getattr(tensor, "ds_tensor", None)) is not None:  # ZeRO-3
        return padded.detach()[: max(min(size, count - size * rank), 0)]
    if mesh := getattr(tensor, "device_mesh", None):  # a DTensor, as under FSDP
        distributed: Any = tensor.detach()
        local = distributed.to_local().reshape(-1)
        for placement, coordinate in zip(distributed.placements, mesh.get_coordinate(), strict=True):
            if placement.is_replicate() and coordinate > 0:
                return local[:0]  # the first replica counts these elements
        return local
    return tensor.detach().reshape(-1)[size * rank : size * (rank + 1)]


MasterLayout = dict[int, list[tuple[torch.Tensor, slice]]]
"""By the `id` of a flat fp32 master tensor: each parameter in it, and the slice that the parameter takes."""


def zero_layout(zero: Any) -> MasterLayout | None:
    """Map the master weights of a ZeRO optimizer back to parameters. Return None for any other optimizer."""
    layout: MasterLayout = defaultdict(list)
    if hasattr(zero, "fp32_partitioned_groups_flat"):  # stage 3: each parameter's padded shard, end to end
        for master, parameters in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True):
            start = 0
            for parameter in parameters:
                layout[id(master)].append((parameter, slice(start, start + len(local_shard(parameter)))))
                start += parameter.ds_tensor.ds_numel
        return layout
    if hasattr(zero, "single_partition_of_fp32_groups"):  # stages 1 and 2
        masters, groups = zero.single_partition_of_fp32_groups, zero.bit16_groups
    elif hasattr(zero, "fp32_groups_flat_partition"):  # stage 1 in bf16
        masters, groups = zero.fp32_groups_flat_partition, zero.bf16_groups
    else:
        return None
    # A group's parameters are views of one buffer, which is cut evenly among the ranks. DeepSpeed's own map
    # of this is wrong under round_robin_gradients, so the offsets are read from the views.
    rank, _ = rank_and_world()
    for master, parameters in zip(masters, groups, strict=True):
        for parameter in parameters:
            start = parameter.storage_offset() - rank * len(master)
            layout[id(master)].append((parameter, slice(max(start, 0), max(start + parameter.numel(), 0))))
    return layout
