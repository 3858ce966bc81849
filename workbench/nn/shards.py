"""Which part of each parameter this rank holds, with or without DeepSpeed, which is not imported."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

CHUNK = {"cpu": 1 << 16, "cuda": 1 << 24}
"""Elements at a time: few enough for a processor's cache, and for a GPU's spare memory."""


def rank_and_world() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def exchange_device() -> torch.device:
    """Where a tensor must be to go to the other ranks."""
    on_host = not dist.is_initialized() or "gloo" in dist.get_backend()
    return torch.device("cpu") if on_host else torch.accelerator.current_accelerator() or torch.device("cpu")


def shape_of(parameter: torch.Tensor) -> torch.Size:
    """Under ZeRO-3 a parameter's own shape is empty."""
    return getattr(parameter, "ds_shape", parameter.shape)


def chunks(flat: torch.Tensor) -> Sequence[torch.Tensor]:
    return flat.split(CHUNK.get(flat.device.type, CHUNK["cuda"]))


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of the flattened tensor, without padding. The parts cover it exactly once."""
    rank, world = rank_and_world()
    count = shape_of(tensor).numel()
    size = math.ceil(count / world)
    if (shard := getattr(tensor, "ds_tensor", None)) is not None:
        return shard.detach()[: max(min(size, count - size * rank), 0)]
    if mesh := getattr(tensor, "device_mesh", None):  # a DTensor, as under FSDP
        spread: Any = tensor.detach()
        places = zip(spread.placements, mesh.get_coordinate(), strict=True)
        is_a_copy = any(placement.is_replicate() and place for placement, place in places)
        return spread.to_local().reshape(-1)[: 0 if is_a_copy else None]
    return tensor.detach().reshape(-1)[size * rank : size * (rank + 1)]


Layout = dict[int, list[tuple[torch.Tensor, slice]]]


def zero_layout(zero: Any) -> Layout | None:
    """By the id of each flat master of a ZeRO optimizer: the parameters in it. None for other optimizers."""
    layout: Layout = defaultdict(list)
    if hasattr(zero, "fp32_partitioned_groups_flat"):  # stage 3
        for master, parameters in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True):
            start = 0
            for parameter in parameters:
                layout[id(master)].append((parameter, slice(start, start + len(local_shard(parameter)))))
                start += parameter.ds_tensor.ds_numel
        return layout
    if hasattr(zero, "single_partition_of_fp32_groups"):
        masters, groups = zero.single_partition_of_fp32_groups, zero.bit16_groups
    elif hasattr(zero, "fp32_groups_flat_partition"):  # stage 1 in bf16
        masters, groups = zero.fp32_groups_flat_partition, zero.bf16_groups
    else:
        return None
    # Parameters are views of one buffer, which is cut evenly among the ranks. DeepSpeed's own map of
    # this is wrong under round_robin_gradients.
    rank, _ = rank_and_world()
    for master, parameters in zip(masters, groups, strict=True):
        for parameter in parameters:
            start = parameter.storage_offset() - rank * len(master)
            layout[id(master)].append((parameter, slice(max(start, 0), max(start + parameter.numel(), 0))))
    return layout
