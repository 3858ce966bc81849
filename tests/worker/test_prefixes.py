"""Runs whose prompts are long enough to be shared, on two ranks, against plain PyTorch in float64."""

import json
import random

import pytest
import torch

from tests.projects import project_at
from tests.worker.faults import Faults
from tests.worker.many import train_all
from tests.worker.post import (
    assert_follows,
    case,
    column,
    create_all,
    resumed,
    weights,
    write_post_training_project,
)
from tests.worker.post_reference import train_plainly

pytestmark = pytest.mark.slow

# Three prompts a step, so that the ranks get unequal work, and one group is parted.
SHORT = {"model": "tiny", "ranks": 2, "train__steps": 2, "train__batch_size": 3, "data__eval_fraction": 0}
GRPO = SHORT | {"grpo__kl_coef": 0.1, "grpo__epochs": 1, "grpo__max_new_tokens": 3}
RECOMPUTING = {"zero": 3, "train__gradient_checkpointing": True}
DPO = case("dpo", **SHORT)
LORA = case("dpo", **SHORT, **RECOMPUTING, lora__rank=2, lora__targets=["k_proj"])
CASES = {
    "dpo": DPO,
    "reward": case("reward", **SHORT),
    "grpo": case("grpo", **GRPO, **RECOMPUTING),
    "lora": LORA,
    "lora-unshared": LORA | {"deepspeed.zero_stage": 2},
    "dpo-unshared": DPO,
    "stopped": DPO,
    "stopped-unshared": DPO,
}
# A run that has no self-check is one as the first release stored it.
FAULTS = {
    name: Faults(stop_at=1 if "stopped" in name else None, no_self_check="unshared" in name) for name in CASES
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, draw = write_post_training_project(tmp_path_factory.mktemp("prefixes")), random.Random(0)
    for file in (root / "prompts.jsonl", root / "pairs.jsonl"):
        rows = [json.loads(line) for line in file.read_text().splitlines()]
        for row in rows:
            row["prompt"] += "".join(draw.choices("fghij", k=draw.choice([35, 50])))
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return root


@pytest.fixture(scope="module")
def runs(root):
    found = train_all(create_all(root, CASES), root, faults=FAULTS)
    return found | train_all([resumed(root, name) for name in CASES if "stopped" in name], root)


def shared(run):
    return {role: model["path"]["shared"] for role, model in run.report()["self_check"].items()}


@pytest.mark.parametrize("name", ["dpo", "reward", "grpo"])
def test_a_run_that_shares_prompts_equals_plain_pytorch(runs, root, name):
    assert shared(runs[name]) == dict.fromkeys(
        ["policy"] if name == "reward" else ["policy", "reference"], True
    )
    assert all(column(runs[name], "grad_norm"))
    assert_follows(runs[name], train_plainly(project_at(root, CASES[name])))


def test_the_reference_rounds_as_the_policy_does(runs):
    assert (runs["dpo"].metrics[0]["margin"], column(runs["grpo"], "kl")[0]) == (0, 0)


@pytest.mark.parametrize("name", ["dpo", "lora"])
def test_sharing_changes_the_rounding_and_no_more(runs, name):
    own, unshared = runs[name], runs[f"{name}-unshared"]
    assert any(not torch.equal(weight, weights(unshared)[key]) for key, weight in weights(own).items())
    for metric in ("loss", "grad_norm"):
        assert column(own, metric) == pytest.approx(column(unshared, metric), rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("kind", ["", "-unshared"])
def test_a_resume_goes_on_as_the_run_began_bit_for_bit(runs, kind):
    run = runs[f"stopped{kind}"]
    assert (run.job.start_step, run.status, shared(run)["policy"]) == (1, "finished", not kind)
    torch.testing.assert_close(weights(run), weights(runs[f"dpo{kind}"]), rtol=0, atol=0)
