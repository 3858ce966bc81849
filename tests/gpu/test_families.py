"""The popular families on a GPU's kernels: packed, and near plain PyTorch in fp32 on the CPU."""

import pytest
import torch

from tests.families.build import POPULAR, save_small, small_model
from tests.gpu.support import ON_GPU, in_groups
from tests.projects import create, project_at, write_project
from tests.worker.many import train_all
from tests.worker.reference import mean_loss
from workbench.data.prepare import prepare
from workbench.dtypes import DTYPES
from workbench.models.locate import locate_model
from workbench.runs.self_check import RunCheck

pytestmark = ON_GPU

GROUP_COUNT = 6
GROUPS = {f"families-{number}": POPULAR[number::GROUP_COUNT] for number in range(GROUP_COUNT)}
BASE = {"train.steps": 2, "train.lr": 1e-4, "train.stats_every": 0, "launch.nproc": 1}
WAYS = {"fp32": {"dtype": "fp32"}, "bf16": {"dtype": "bf16"}, "lora": {"dtype": "bf16", "lora.rank": 2}}


@pytest.fixture(scope="module")
def group(request, tmp_path_factory):
    root = write_project(tmp_path_factory.mktemp(request.param))
    attempts = []
    for family in GROUPS[request.param]:
        save_small(family, root / family)
        for way, changes in WAYS.items():
            attempts.append(create(project_at(root, BASE | changes | {"model": family}), f"{family}-{way}"))
    return root, train_all(attempts, root, keep_going=True)


@torch.no_grad()
def first_loss(root, family):
    project = project_at(root, BASE | {"model": family})
    dataset = prepare(project, locate_model(project))
    return mean_loss(small_model(family), [dataset.train[index] for index in dataset.batch(1)])


@pytest.mark.parametrize("way", WAYS)
@in_groups(GROUPS)
def test_a_family_is_packed_and_has_the_loss_of_transformers(group, name, way):
    root, runs = group
    run = runs[f"{name}-{way}"]
    assert (run.status, run.skipped) == ("finished", 0), run.outcome
    check = RunCheck.read(run.run)
    assert (check.packed, check.warnings) == (True, [])
    tolerance = max(2 * DTYPES[run.job.plan["dtype"]].epsilon, 1e-4)
    assert run.metrics[0]["loss"] == pytest.approx(first_loss(root, name), rel=tolerance)
