import pytest
import torch

from tests.projects import create, project_at, write_project
from tests.worker.many import REALLY_PARTITIONED, train_all
from tests.worker.reference import train_plainly
from workbench.dtypes import DTYPES

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]

BASE = {
    "train.schedule": "constant",
    "train.warmup": 0,
    "train.steps": 3,
    "launch.nproc": 1,
    "deepspeed.overrides": REALLY_PARTITIONED | {"fp16": {"initial_scale_power": 10}},
}
CASES = {
    f"{dtype}-{zero}-{offload}": {"dtype": dtype, "deepspeed.zero_stage": zero, "deepspeed.offload": offload}
    for dtype in DTYPES
    for zero, offload in [*((zero, "none") for zero in range(4)), (2, "optimizer"), (3, "all")]
} | {"auto": {"dtype": "auto"}}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = write_project(tmp_path_factory.mktemp("gpu"))
    attempts = [create(project_at(root, BASE | changes), name) for name, changes in CASES.items()]
    return train_all(attempts, root), train_plainly(project_at(root, BASE))


@pytest.mark.parametrize("name", CASES)
def test_the_gpu_follows_float64_on_the_cpu(trained, name):
    runs, (_, losses, norms) = trained
    run = runs[name]
    tolerance = max(2 * DTYPES[run.job.plan["dtype"]].epsilon, 1e-4)
    assert (run.status, run.job.plan["device"]) == ("finished", "cuda")
    assert [entry["loss"] for entry in run.metrics] == pytest.approx(losses, rel=tolerance)
    assert [entry["grad_norm"] for entry in run.metrics] == pytest.approx(norms, rel=tolerance)


def test_auto_is_bf16_where_it_is_native(trained):
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    assert trained[0]["auto"].job.plan["dtype"] == ("bf16" if native else "fp16")
