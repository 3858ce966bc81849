"""Steps an optimizer on a flat shard, beside the library's own on whole matrices, with equal gradients."""

import math
import random

import torch

from tests.worker.optimizer_reference import library_optimizer
from workbench.nn.emulation import products_in_fp32
from workbench.nn.shards import rank_and_world
from workbench.worker.optimizers.muon import Muon

ARGUMENTS = {"lr": 0.01, "weight_decay": 0.1, "betas": (0.8, 0.95)}


def step_both(name, kind, shapes, device="cpu"):
    """Return this rank's shard after three steps, and the same range of the library's weights."""
    rank, world_size = rank_and_world()
    sizes = [math.prod(shape) for shape in shapes]
    shard_size = math.ceil(sum(sizes) / world_size)
    own = slice(rank * shard_size, (rank + 1) * shard_size)
    generator = torch.Generator().manual_seed(0)

    def draw(scales):
        parts = [torch.randn(size, generator=generator) * x for size, x in zip(sizes, scales, strict=True)]
        return torch.cat([*parts, torch.zeros(shard_size * world_size - sum(sizes))]).to(device)

    def views(flat):
        return [x.view(shape) for x, shape in zip(flat[: sum(sizes)].split(sizes), shapes, strict=True)]

    def matrices(flat):
        return [matrix for view in views(flat) for matrix in (view if view.ndim == 3 else [view])]

    whole = draw([1] * len(shapes))
    master = whole[own].clone()
    model = torch.nn.ModuleList([torch.nn.Linear(64, 64, bias=False)])
    optimizer = kind([{"params": list(model.parameters())}], model, **ARGUMENTS)
    optimizer.param_groups[0]["params"] = [master]  # as ZeRO does
    starts = [view.storage_offset() - own.start for view in views(whole)]
    parts = [slice(max(start, 0), max(start + size, 0)) for start, size in zip(starts, sizes, strict=True)]
    optimizer.layout = {id(master): list(zip(views(whole), parts, strict=True))}
    stepped = matrices(whole)
    library = library_optimizer(name, stepped, **ARGUMENTS)
    for _ in range(3):
        gradient = draw([1e-4 ** (index % 2) for index in range(len(shapes))])
        master.grad = gradient[own].clone()
        for matrix, part in zip(stepped, matrices(gradient), strict=True):
            matrix.grad = part
        optimizer.step()
        with products_in_fp32():
            library.step()
    return master, whole[own]


def check_muon_on_shards(folder):
    """Run on every rank. The shapes include a matrix that all ranks share, and stacks of experts."""
    rng = random.Random(0)
    drawn = [
        [[rng.randint(2, 12) for _ in range(rng.choice([2, 2, 3]))] for _ in range(rng.randint(1, 5))]
        for _ in range(20)
    ]
    for shapes in [[(2, 2)], [(2, 3), (20, 31), (3, 2)], [(4, 4)] * 3, *drawn]:
        torch.testing.assert_close(*step_both("muon", Muon, shapes), rtol=0, atol=1e-6)
    (folder / f"shards-checked-{rank_and_world()[0]}").touch()
