"""GRPO's variants and its tools on real DeepSpeed, against a float64 loop and TRL."""

import json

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
    save_biased,
    weights,
    write_post_training_project,
)
from tests.worker.post_reference import STOP, train_plainly
from tests.worker.post_tools import ANSWERS, Calling, with_tools, write_caller

pytestmark = pytest.mark.slow

VARIANTS = {
    "dapo": {"grpo__clip_range": 0.02, "grpo__clip_range_high": 0.05, "grpo__mask_truncated": True},
    "grpo": {"grpo__clip_range": 0.05, "grpo__scale_rewards": "batch", "train__packing": False},
    "dr_grpo": {"grpo__clip_range": 0.05, "grpo__scale_rewards": "none", "grpo__mask_truncated": True},
    "gspo": {"grpo__clip_range": 0.03, "grpo__clip_range_high": 0.04, "grpo__mask_truncated": True},
}


def variant(loss, dtype="fp32", zero=2, ranks=1, **more):
    short = {"train__steps": 2, "train__batch_size": 3, "data__eval_fraction": 0, "model": "wavering"}
    short["train__lr"] = 3e-5  # at more, it learns within a step never to stop
    return case("grpo", dtype, zero, ranks, grpo__loss=loss, **short | VARIANTS[loss] | more)


def all_cut(**more):
    """One token, drawn at a temperature at which it is hardly ever the stop token."""
    return variant("gspo", grpo__max_new_tokens=1, grpo__temperature=100, train__batch_size=1, **more)


ONE_RANK = {loss: variant(loss) for loss in VARIANTS}
TWO_RANKS = {f"{loss}-two": variant(loss, zero=3 if loss == "gspo" else 2, ranks=2) for loss in VARIANTS}
RESUMED = ["gspo", "tools"]
HALF = {f"gspo-{dtype}": variant("gspo", dtype, lora__rank=2, train__lr=1e-2) for dtype in ("bf16", "fp16")}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write_post_training_project(tmp_path_factory.mktemp("variants"))
    save_biased(root, "wavering", {STOP: 0.55})  # it stops after about one token in five
    write_caller(root)
    return root


@pytest.fixture(scope="module")
def runs(root):
    cases = ONE_RANK | HALF | {"all-cut": all_cut(zero=3), "tools": with_tools()}
    cases |= {f"stopped-{name}": cases[name] for name in RESUMED}
    stops = {f"stopped-{name}": Faults(stop_at=1) for name in RESUMED}
    found = train_all(create_all(root, cases), root, faults=stops)
    found |= train_all([resumed(root, name) for name in stops], root)
    two = TWO_RANKS | {"tools-two": with_tools(3, 2)}
    return found | train_all(create_all(root, two), root)


@pytest.mark.parametrize("loss", VARIANTS)
def test_one_rank_and_two_equal_the_float64_loop(runs, root, loss):
    plain = train_plainly(project_at(root, ONE_RANK[loss]))
    assert_follows(runs[loss], plain)
    assert_follows(runs[f"{loss}-two"], plain)
    assert max(column(runs[loss], "clipped")) > 0
    assert all(0 < share < 1 for share in column(runs[loss], "finished"))


@pytest.mark.parametrize("loss", VARIANTS)
def test_losses_and_gradients_equal_trls(runs, root, loss):
    from tests.worker.post_trl import train_with_trl

    assert_follows(runs[loss], train_with_trl(project_at(root, ONE_RANK[loss])))


@pytest.mark.parametrize("name", HALF)
def test_an_adapter_learns_in_16_bits(runs, name):
    assert (runs[name].status, runs[name].skipped) == ("finished", 0)
    first, second = column(runs[name], "kl")
    assert first == 0 != second


def test_a_step_whose_completions_are_all_left_out_has_no_gradient(runs):
    run = runs["all-cut"]
    assert run.status == "finished", run.outcome
    assert json.loads(run.attempt.rows.read_text().splitlines()[0])["loss"] == [0]
    for metric in ("finished", "loss", "grad_norm"):
        assert column(run, metric) == [0, 0]


@pytest.mark.parametrize("name", RESUMED)
def test_a_resumed_run_is_the_unbroken_one_bit_for_bit(runs, name):
    stopped = runs[f"stopped-{name}"]
    assert (stopped.job.start_step, stopped.status) == (1, "finished")
    assert column(stopped, "loss") == column(runs[name], "loss")
    torch.testing.assert_close(weights(stopped), weights(runs[name]), rtol=0, atol=0)


def test_with_tools_one_rank_and_two_under_zero_3_equal_the_float64_loop(runs, root):
    plain = Calling(root, with_tools()).train()
    for name in ("tools", "tools-two"):
        assert_follows(runs[name], plain)
    assert set(plain.answers) >= set(ANSWERS.values())
    assert plain.endings == {"answer", "turns", "tokens"}
    assert not list(root.rglob("secret-was-called"))


def test_a_whole_group_is_recorded_with_its_rewards_advantages_and_calls(runs):
    records = map(json.loads, runs["tools"].attempt.samples.read_text().splitlines())
    groups = [sample["group"] for record in records for sample in record["samples"] if "group" in sample]
    assert [len(group) for group in groups] == [3, 3]
    for group in groups:
        rewards = torch.tensor([sum(each["rewards"].values()) for each in group], dtype=torch.float64)
        expected = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        assert [each["advantage"] for each in group] == pytest.approx(expected.tolist())
    assert any("tool_calls" in turn for group in groups for each in group for turn in each.get("turns", []))
