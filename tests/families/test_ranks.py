"""Experts, layers that carry state and a large vocabulary, packed on two ranks, against plain PyTorch."""

import pytest
import torch

from tests.families.build import save_small
from tests.projects import create, project_at, write_project
from tests.worker.many import REALLY_PARTITIONED, train_all
from tests.worker.reference import train_plainly
from workbench.runs.self_check import RunCheck

pytestmark = pytest.mark.slow

BASE = {
    "launch.nproc": 2,
    "deepspeed.zero_stage": 3,
    "deepspeed.overrides": REALLY_PARTITIONED,
    # Five rows of very different lengths, so that the ranks have different numbers of them.
    "train": {"steps": 3, "batch_size": 5, "lr": 1e-3, "schedule": "constant", "warmup": 0},
}
# With one of 64 experts for each token, either rank uses some that the other does not.
MODELS = {
    "qwen3_moe": {"num_experts": 64, "num_local_experts": 64, "num_experts_per_tok": 1},
    "gpt_oss": {},
    "qwen3_next": {},
    "nemotron_h": {},
    "gemma3_text": {"vocab_size": 140_000},  # whose embeddings' gradient has its norm taken in pieces
}
CASES = {family: {"model": family} for family in MODELS} | {
    "checkpointed": {"model": "qwen3_next", "train.gradient_checkpointing": True},
    "zero-2": {"model": "gemma3_text", "deepspeed.zero_stage": 2},
    "one-row": {"model": "qwen3_next", "train.batch_size": 1},
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write_project(tmp_path_factory.mktemp("families"))
    for family, settings in MODELS.items():
        save_small(family, root / family, **settings)
    return root


@pytest.fixture(scope="module")
def runs(root):
    return train_all([create(project_at(root, BASE | case), name) for name, case in CASES.items()], root)


@pytest.mark.parametrize("name", CASES)
def test_losses_and_gradient_norms_are_those_of_each_example_alone(root, runs, name):
    # The experts' grouped product has no float64.
    _, losses, norms = train_plainly(project_at(root, BASE | CASES[name]), dtype=torch.float32)
    assert RunCheck.read(runs[name].run).packed
    assert [step["loss"] for step in runs[name].metrics] == pytest.approx(losses, rel=1e-4)
    assert [step["grad_norm"] for step in runs[name].metrics] == pytest.approx(norms, rel=1e-4)
