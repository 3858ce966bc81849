import pytest
import torch

from tests.projects import create, project_at, write_project
from tests.worker.faults import Faults
from tests.worker.many import REALLY_PARTITIONED, train_all
from tests.worker.post import case, create_all, resumed, write_post_training_project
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
} | {"auto": {"dtype": "auto"}, "compiled": {"dtype": "auto", "train.compile": True}}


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


POST = {
    f"{objective}-{dtype}-{name}": case(
        objective, dtype, zero, lora__rank=rank, ppo__epochs=1, grpo__epochs=1
    )
    for objective in ("reward", "dpo", "ppo", "grpo")
    for dtype in ("bf16", "fp16")
    for name, zero, rank in (("whole", 2, 0), ("lora", 3, 2))
} | {"sft-4bit": case("sft", "bf16", lora__rank=2, lora__base_4bit=True)}


@pytest.fixture(scope="module")
def post_trained(tmp_path_factory):
    root = write_post_training_project(tmp_path_factory.mktemp("post"))
    found = train_all(
        create_all(root, POST | {"stop-at-2-ppo": POST["ppo-bf16-whole"]}),
        root,
        faults={"stop-at-2-ppo": Faults(stop_at=2)},
    )
    return found | train_all([resumed(root, "stop-at-2-ppo")], root)


@pytest.mark.parametrize("name", [*POST, "stop-at-2-ppo"])
def test_each_objective_starts_where_it_must_and_finishes(post_trained, name):
    run, first = post_trained[name], post_trained[name].metrics[0]
    assert (run.status, run.step, run.skipped) == ("finished", 3, 0)
    assert (first.get("kl", 0), first.get("ratio", 1), first.get("margin", 0)) == (0, 1, 0)
