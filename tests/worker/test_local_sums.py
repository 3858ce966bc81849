"""ZeRO-2 on two real ranks, with one reduction for an update and with one for each micro-batch."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from tests.projects import create, project_at, write_project
from tests.worker.many import train_all
from tests.worker.reference import train_plainly
from workbench.launch.process.ranks import local_environment

pytestmark = pytest.mark.slow

PRECISIONS = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True, "check_grad_overflow": True}},
    "fp16": {"fp16": {"enabled": True, "loss_scale": 8}},
}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
CASES = {
    **{dtype: (dtype, {}) for dtype in PRECISIONS},
    **{f"{dtype}, offloaded": (dtype, OFFLOAD) for dtype in PRECISIONS},
    "bf16, overlapped": ("bf16", {"overlap_comm": True}),
    "bf16, no bucket": ("bf16", {"contiguous_gradients": False}),
}
SIZES = {"large": 301, "small": 7, "first_only": 20}  # a bucket holds 100
MICRO_BATCHES = 4


def slopes(rank, number):
    """One micro-batch's gradients. They are exact in 16 bits, and the later ones vanish in a 16-bit sum."""
    scale = 2.0**-12 if number else 1.0
    names = [name for name in SIZES if name != "first_only" or not number]
    return {name: scale * (1 + rank + torch.arange(SIZES[name]) % 4) for name in names}


def new_engine(case, reduces_once):
    from workbench.worker.engine import Engine

    module = torch.nn.Module()
    for name, size in SIZES.items():
        module.register_parameter(name, torch.nn.Parameter(torch.zeros(1, size)))
    dtype, zero = CASES[case]
    config = PRECISIONS[dtype] | {
        "train_micro_batch_size_per_gpu": 1,
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "gradient_clipping": 0,
        "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
        "zero_optimization": zero | {"stage": 2, "reduce_bucket_size": 100},
    }
    engine = Engine(module, config)
    engine.has_room_for_sums = reduces_once
    return engine


def update(engine, rank, count=MICRO_BATCHES, spoil=lambda number: 1):
    """Return the update, this rank's shard of the gradient that was stepped, and the numbers reduced."""
    from workbench.worker.engine import UpdateBatch

    def loss_sum(number):
        terms = [getattr(engine.module, name).float() * slope for name, slope in slopes(rank, number).items()]
        return spoil(number) * sum(term.sum() for term in terms)

    def before_step(optimizer, *_):
        stepped.extend(optimizer.param_groups[0]["params"][0].grad.tolist())

    stepped = []
    batch = UpdateBatch([partial(engine.run, partial(loss_sum, number)) for number in range(count)], 2)
    with (
        engine.optimizer.optimizer.register_step_pre_hook(before_step),
        patch.object(torch.distributed, "all_reduce", wraps=torch.distributed.all_reduce) as all_reduce,
    ):
        result = engine.update(batch, lr=0.01)
    tensors = [call.args[0] if call.args else call.kwargs["tensor"] for call in all_reduce.call_args_list]
    return result, stepped, sum(tensor.numel() for tensor in tensors if tensor.numel() > 1)


def observe(rank, folder):
    os.environ |= local_environment(rank, 2, "cpu", folder / "store")
    from workbench.worker.process import setup

    setup.join_ranks()
    found = {"each time": update(new_engine("bf16", False), rank)}
    for case in CASES:
        engine = new_engine(case, True)
        found[case] = {
            "first": update(engine, rank),
            "spoilt": update(engine, rank, spoil=lambda number: torch.inf if rank == number == 1 else 1),
            "single": update(engine, rank, count=1),
            "again": update(engine, rank),
        }
    failing = new_engine("bf16", True)
    if rank == 0:  # the other rank takes no part, so any reduction would never end
        with pytest.raises(ZeroDivisionError):
            update(failing, rank, spoil=lambda number: 1 / (2 - number))
    torch.distributed.barrier()
    return found


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["tests.worker.preload"])
    with chdir(Path(__file__).parents[2]), ProcessPoolExecutor(2, processes) as pool:
        return list(pool.map(observe, range(2), [tmp_path_factory.mktemp("local-sums")] * 2))


def mean_gradient(count):
    each = [slopes(rank, number) for rank in range(2) for number in range(count)]
    return torch.cat([sum(one[name].double() for one in each if name in one) / 2 for name in SIZES]).tolist()


@pytest.mark.parametrize("case", CASES)
def test_the_stepped_gradient_is_the_exact_mean_and_an_overflow_leaves_no_trace(ranks, case):
    for name, count in [("first", MICRO_BATCHES), ("single", 1), ("again", MICRO_BATCHES)]:
        assert [value for found in ranks for value in found[case][name][1]] == mean_gradient(count), name
    assert [found[case]["spoilt"][0].applied for found in ranks] == [False, False]


@pytest.mark.parametrize("case", CASES)
def test_each_gradient_is_reduced_once(ranks, case):
    assert ranks[0][case]["first"][2] == sum(SIZES.values())
    assert ranks[0]["each time"][2] == MICRO_BATCHES * (301 + 7) + 20


def test_a_run_follows_float64(tmp_path):
    root = write_project(tmp_path)
    changes = {
        "train": {"steps": 3, "micro_batch_size": 1, "schedule": "constant", "warmup": 0},
        "launch.nproc": 2,
        "deepspeed.reduce_once": True,
    }
    run = train_all([create(project_at(root, changes | {"dtype": "fp32"}), "once")], root)["once"]
    _, losses, norms = train_plainly(project_at(root, changes))
    assert run.job.plan["reduce_once"]
    assert [entry["loss"] for entry in run.metrics] == pytest.approx(losses, rel=1e-4)
    assert [entry["grad_norm"] for entry in run.metrics] == pytest.approx(norms, rel=1e-4)
