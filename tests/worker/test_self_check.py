"""A run checks its fast path before step 1, falls back from what is wrong, and keeps the path it began on."""

from contextlib import chdir
from dataclasses import replace

import pytest
from rich.console import Console

from tests.families.build import save_small
from tests.worker.faults import Faults
from tests.worker.many import train_all
from tests.worker.post import case, column, create_all, resumed, write_post_training_project
from workbench.commands.starting import Start
from workbench.config.project import Override
from workbench.launch.cluster import Cluster
from workbench.runs.curves import Curves
from workbench.views import alerts
from workbench.views.runs import report

LEAK, STALE = Faults(leaky_packing=True), Faults(stale_cache=True)
SFT, GRPO = case("sft", train__steps=2), case("grpo", train__steps=1)


def train_cases(root, cases):
    attempts = create_all(root, {name: changes for name, (changes, _) in cases.items()})
    return train_all(attempts, root, faults={name: faults for name, (_, faults) in cases.items()})


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_post_training_project(tmp_path_factory.mktemp("checked"))


@pytest.fixture(scope="module")
def runs(root):
    cases = {
        "sft": (SFT, Faults()),
        "padded": (SFT | {"train.packing": False}, Faults()),
        "leaky": (SFT, LEAK),
        "grpo": (GRPO, Faults()),
        "stale": (GRPO, STALE),
    }
    return train_cases(root, cases)


def paths(run, shortcut):
    assert run.status == "finished", run.outcome
    return {role: model["path"][shortcut] for role, model in run.report()["self_check"].items()}


def assert_learn_the_same(run, other, *more):
    assert (run.status, other.status) == ("finished", "finished"), (run.outcome, other.outcome)
    for name in ("loss", "grad_norm", *more):
        assert column(run, name) == column(other, name), name


def test_a_sound_run_keeps_every_shortcut(runs):
    assert [runs[name].report()["packed"] for name in ("sft", "padded", "grpo")] == [True, False, True]
    assert not any(runs[name].self_check.warnings for name in ("sft", "padded", "grpo"))
    assert paths(runs["grpo"], "cached")["policy"]


def test_a_fault_in_packing_is_caught_and_the_run_learns_as_a_padded_one(runs):
    assert runs["leaky"].report()["packed"] is False
    assert_learn_the_same(runs["leaky"], runs["padded"])


def test_a_fault_in_the_cache_is_caught_and_the_run_samples_as_a_sound_one(runs):
    assert not paths(runs["stale"], "cached")["policy"] and runs["stale"].report()["packed"]
    assert "when sampling uses the KV cache" in runs["stale"].self_check.warnings[0]
    assert_learn_the_same(runs["stale"], runs["grpo"], "reward", "length", "eval_reward")


def test_the_report_and_the_dashboard_say_why(runs):
    [warning] = runs["leaky"].self_check.warnings
    assert "one example has an effect on another" in warning
    console = Console(width=300)
    with console.capture() as printed:
        console.print(report(runs["leaky"]))
    assert warning in printed.get()
    assert [alert.headline for alert in alerts.alerts(Curves(runs["leaky"]))] == [warning]


def forked(root, name, new_name, **train):
    overrides = [Override(("train", key), value, "--set") for key, value in train.items()]
    with chdir(root):
        return Start.of(overrides, new_name, name).attempt(Cluster())


@pytest.mark.slow
def test_a_run_keeps_its_path_unless_the_user_changes_packing(root, runs):
    save_small("gemma2", root / "gemma2")  # which the first release padded
    stop, unchecked = Faults(stop_at=1), Faults(stop_at=1, no_self_check=True)
    begun = {
        "fell-back": (SFT, replace(LEAK, stop_at=1)),
        "breaks": (SFT, stop),
        "switched": (SFT | {"train.packing": False}, stop),
        "old-llama": (SFT, unchecked),
        "old-gemma": (SFT | {"model": "gemma2"}, unchecked),
    }
    assert train_cases(root, begun)["old-llama"].report()["packed"] is None
    attempts = [
        forked(root, "fell-back", "fork"),
        forked(root, "old-gemma", "old-fork"),
        forked(root, "breaks", "mended", packing=False),
        resumed(root, "switched", {"train.packing": True}),
        *(resumed(root, name) for name in ("fell-back", "breaks", "old-llama", "old-gemma")),
    ]
    later = train_all(attempts, root, faults={"breaks": LEAK, "mended": LEAK})
    broken = later.pop("breaks")
    assert (broken.status, list(broken.run.checkpoints())) == ("failed", [1])
    assert "the path that the run began on" in broken.outcome.error
    packed = {name for name, run in later.items() if paths(run, "packed")["policy"]}
    assert packed == {"switched", "old-llama"}
    quick = {name for name, run in later.items() if run.self_check.quick_kernels}
    assert quick == later.keys() - {"old-llama", "old-gemma", "old-fork"}
    for name in ("fell-back", "fork"):
        assert_learn_the_same(later[name], runs["padded"])
        assert later[name].self_check.warnings == runs["leaky"].self_check.warnings
    assert_learn_the_same(later["old-llama"], runs["sft"])


@pytest.mark.slow
def test_two_ranks_under_zero_3_reach_one_verdict_and_are_left_undisturbed(root):
    save_small("mixtral", root / "mixtral")  # DeepSpeed has hooks of its own on blocks of experts
    sharded = {"deepspeed.zero_stage": 3, "launch.nproc": 2}
    experts = SFT | sharded | {"model": "mixtral", "train.gradient_checkpointing": True}
    cases = {
        "experts": (experts, Faults()),
        "experts-unchecked": (experts, Faults(no_self_check=True)),
        "raises": (SFT | sharded, Faults(failing_packing=True)),
        "sharded-padded": (SFT | sharded | {"train.packing": False}, Faults(no_self_check=True)),
        "ppo": (case("ppo", train__steps=1, ppo__epochs=1) | sharded, replace(LEAK, stale_cache=True)),
    }
    runs = train_cases(root, cases)
    assert runs["experts"].self_check.warnings == []
    assert_learn_the_same(runs["experts"], runs["experts-unchecked"])
    assert "TypeError (planted)" in runs["raises"].self_check.warnings[0]
    assert_learn_the_same(runs["raises"], runs["sharded-padded"])
    # Only the last rank's packing leaks.
    assert paths(runs["ppo"], "packed") == {"policy": False, "reference": False, "critic": False}
    assert not paths(runs["ppo"], "cached")["policy"]
