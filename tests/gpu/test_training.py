"""SFT on a GPU in every dtype, ZeRO stage and offload, against plain PyTorch in float64 on the CPU."""

import pytest
import torch

from tests.families.build import save_small
from tests.gpu.support import DEVICE, ON_GPU, in_groups, no_stand_in
from tests.projects import create, project_at, write_project
from tests.worker.many import REALLY_PARTITIONED, train_all
from tests.worker.reference import train_plainly
from workbench.ds.plan import make_plan
from workbench.dtypes import DTYPES
from workbench.hardware import detect
from workbench.runs.self_check import RunCheck

pytestmark = ON_GPU

BASE = {
    "model": "llama",  # with two heads of keys for four of queries
    "train": {"steps": 5, "batch_size": 4, "micro_batch_size": 3, "lr": 3e-4, "schedule": "constant"},
    "train.warmup": 0,
    "launch.nproc": 1,
    "deepspeed.overrides": REALLY_PARTITIONED | {"fp16": {"initial_scale_power": 10}},
}
SHARDINGS = [*((zero, "none") for zero in range(4)), (1, "optimizer"), (2, "optimizer"), (3, "all")]
GROUPS = {
    dtype: {
        f"{dtype}-{zero}-{offload}": {
            "dtype": dtype,
            "deepspeed.zero_stage": zero,
            "deepspeed.offload": offload,
        }
        for zero, offload in SHARDINGS
    }
    for dtype in DTYPES
}
TILED = {"dtype": "auto", "train.gradient_checkpointing": True, "train.tiled_mlp": True}
GROUPS["others"] = {
    "one-micro-batch": {"dtype": "auto", "train.micro_batch_size": "auto"},
    "padded": {"dtype": "auto", "train.packing": False},
    "checkpointed": {"dtype": "auto", "train.gradient_checkpointing": True},
    "tiled": TILED,
    "tiled-and-offloaded": TILED | {"train.offload_activations": True},
    "tiled-and-offloaded-3": TILED | {"train.offload_activations": True, "deepspeed.zero_stage": 3},
    "compiled": {"dtype": "auto", "train.compile": True},
}


@pytest.fixture(scope="module")
def group(request, tmp_path_factory):
    root = write_project(tmp_path_factory.mktemp(request.param))
    save_small("llama", root / "llama")
    cases = GROUPS[request.param]
    attempts = [create(project_at(root, BASE | changes), name) for name, changes in cases.items()]
    return train_all(attempts, root, keep_going=True), train_plainly(project_at(root, BASE))


@in_groups(GROUPS)
def test_the_gpu_follows_float64_on_the_cpu(group, name, record_property):
    runs, (_, losses, norms) = group
    run = runs[name]
    assert (run.status, run.job.plan["device"]) == ("finished", DEVICE), run.outcome
    assert RunCheck.read(run.run).warnings == []
    tolerance = max(2 * DTYPES[run.job.plan["dtype"]].epsilon, 1e-4)
    for key, expected in (("loss", losses), ("grad_norm", norms)):
        actual = [entry[key] for entry in run.metrics]
        record_property(key, max(abs(a / b - 1) for a, b in zip(actual, expected, strict=True)))
        assert actual == pytest.approx(expected, rel=tolerance)


@no_stand_in
def test_auto_is_bf16_where_it_is_native(tmp_path):
    plan, _ = make_plan(project_at(write_project(tmp_path), {"dtype": "auto"}), detect())
    assert plan.dtype == ("bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16")
