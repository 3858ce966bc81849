"""A run checks its fast path before step 1, falls back from what is wrong, and keeps the path it began on."""

import pytest

from tests.worker.faults import Faults
from tests.worker.many import train_all
from tests.worker.post import case, column, create_all, write_post_training_project

LEAK, STALE = Faults(leaky_packing=True), Faults(stale_cache=True)
CASES = {
    "sft": (case("sft"), Faults()),
    "padded": (case("sft", train__packing=False), Faults()),
    "leaky": (case("sft"), LEAK),
    "grpo": (case("grpo", train__steps=1), Faults()),
    "stale": (case("grpo", train__steps=1), STALE),
    "ppo-leaky": (case("ppo", "bf16", lora__rank=2, train__steps=1), LEAK),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_post_training_project(tmp_path_factory.mktemp("checked"))


@pytest.fixture(scope="module")
def runs(root):
    attempts = create_all(root, {name: changes for name, (changes, _) in CASES.items()})
    return train_all(attempts, root, faults={name: faults for name, (_, faults) in CASES.items()})


def paths(run, shortcut):
    assert run.status == "finished", run.outcome
    return {role: model["path"][shortcut] for role, model in run.report()["self_check"].items()}


def test_a_sound_run_keeps_every_shortcut(runs):
    assert [runs[name].report()["packed"] for name in ("sft", "padded", "grpo")] == [True, False, True]
    assert not any(runs[name].self_check.warnings for name in ("sft", "padded", "grpo"))
    assert paths(runs["grpo"], "cached")["policy"]


def test_a_fault_in_packing_is_caught_and_the_run_learns_as_a_padded_one(runs):
    assert runs["leaky"].report()["packed"] is False
    [warning] = runs["leaky"].self_check.warnings
    assert "one example has an effect on another" in warning
    for name in ("loss", "grad_norm"):
        assert column(runs["leaky"], name) == column(runs["padded"], name)


def test_a_fault_in_packing_shows_through_a_new_adapter_and_a_new_score_head_in_bf16(runs):
    assert paths(runs["ppo-leaky"], "packed") == {"policy": False, "critic": False}


def test_a_fault_in_the_cache_is_caught_and_the_run_samples_as_a_sound_one(runs):
    assert not paths(runs["stale"], "cached")["policy"] and runs["stale"].report()["packed"]
    assert "when sampling uses the KV cache" in runs["stale"].self_check.warnings[0]
    for name in ("reward", "length", "loss", "grad_norm", "eval_reward"):
        assert runs["stale"].last(name) == runs["grpo"].last(name)
