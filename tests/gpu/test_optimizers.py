"""Muon and 8-bit AdamW on a GPU, against the libraries' own optimizers."""

import pytest
import torch

from tests.gpu.support import DEVICE, ON_GPU, in_groups
from tests.projects import create, project_at, save_gpt2, write_project
from tests.worker.faults import Faults
from tests.worker.many import train_all
from tests.worker.optimizer_reference import train_with_library
from tests.worker.optimizer_shards import step_both
from tests.worker.test_optimizers import BASE
from tests.worker.test_resume import case, curve, resumed
from workbench.worker.optimizers.eight_bit import AdamW8bit

pytestmark = ON_GPU

GROUPS = {
    optimizer: {f"{optimizer}-{dtype}-{zero}": case(dtype, zero, 1) for dtype, zero in shardings}
    for optimizer, shardings in {
        "muon": [("fp32", 0), ("auto", 1), ("fp16", 2)],
        "adamw_8bit": [("fp32", 0), ("fp16", 2), ("auto", 3)],
    }.items()
}


@pytest.fixture(scope="module")
def group(request, tmp_path_factory):
    root = write_project(tmp_path_factory.mktemp(request.param))
    save_gpt2(root, "gpt2-small", n_embd=96, n_layer=1)
    settings, cases = BASE | {"train.optimizer": request.param}, GROUPS[request.param]
    attempts = [create(project_at(root, settings | changes), name) for name, changes in cases.items()]
    train_all(attempts, root, faults=dict.fromkeys(cases, Faults(stop_at=2)))
    runs = train_all([resumed(root, name) for name in cases], root, keep_going=True)
    return runs, train_with_library(project_at(root, settings))


@in_groups(GROUPS)
def test_a_resumed_run_follows_the_library_on_the_cpu(group, name):
    runs, reference = group
    run = runs[name]
    assert (run.status, run.job.plan["device"], run.job.start_step) == ("finished", DEVICE, 2), run.outcome
    is_fp32 = run.job.plan["dtype"] == "fp32"
    assert curve(run, "loss") == pytest.approx(reference.losses, rel=1e-3 if is_fp32 else 2e-2)
    if is_fp32:
        assert reference.distance(run) < 0.05


def test_the_8_bit_kernel_takes_pieces_at_any_offset():
    shapes = [(65, 67), (70, 61), (99, 43)]
    torch.testing.assert_close(*step_both("adamw_8bit", AdamW8bit, shapes, DEVICE), rtol=0, atol=1e-6)
