"""What a sweep decides before it trains: its rungs, its grid, its GPUs, and what it refuses."""

import json
from contextlib import chdir
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.projects import create, project_at, ragged_rows
from workbench.commands.common.options import overrides
from workbench.config.schema import Train
from workbench.errors import WorkbenchError
from workbench.hardware import Hardware
from workbench.launch.sweep.check import check_sweep, choose_name
from workbench.launch.sweep.gpus import allot, gpu_ids, with_one_gpu
from workbench.launch.sweep.grid import make_grid, split_values
from workbench.launch.sweep.halving import rung_sizes, stop_steps
from workbench.schedule import is_evaluated

BY_EXACT = ["eval.metrics=exact", "eval.best_by=exact"]


def cost(trials, train, steps):
    sizes = rung_sizes(trials)
    stops = stop_steps(train, steps, len(sizes))
    return sum(size * (stop - start) for size, stop, start in zip(sizes, stops, [0, *stops], strict=False))


@pytest.mark.parametrize(("trials", "percent"), [(2, 100), (4, 70), (8, 45), (16, 27.5)])
def test_a_sweep_costs_what_the_manual_says(trials, percent):
    assert cost(trials, Train(), 1000) == trials * 10 * percent


@pytest.mark.parametrize("eval_every", ["auto", 0, 1, 3, 7, 11, 50])
def test_eight_trials_take_under_half_of_the_grids_steps(eval_every):
    train = Train(eval_every=eval_every)
    assert [steps for steps in range(5, 200) if 2 * cost(8, train, steps) >= 8 * steps] == []


@given(st.integers(2, 256), st.integers(1, 5000), st.sampled_from(["auto", 0, 1, 13, 500]))
def test_rungs_halve_down_to_two_and_stops_rise_to_the_last_step(trials, steps, eval_every):
    sizes = rung_sizes(trials)
    stops = stop_steps(Train(eval_every=eval_every), steps, len(sizes))
    assert (sizes[0], sizes[-1], stops[-1], len(stops)) == (trials, 2, steps, len(sizes))
    assert all(2 * later - earlier in (0, 1) for earlier, later in pairwise(sizes))
    assert stops[0] >= 1 and stops == sorted(stops)


def test_a_stop_moves_to_a_nearby_evaluation():
    assert stop_steps(Train(), 87, 3) == [18, 36, 87]
    assert all(is_evaluated(Train(), step, 87) for step in (18, 36))
    assert stop_steps(Train(eval_every=50), 87, 3) == [17, 34, 87]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-3, 3e-4", ["1e-3", "3e-4"]),
        ("[q_proj,v_proj],[]", ["[q_proj,v_proj]", "[]"]),
        ("{a: 1, b: [2, 3]},null", ["{a: 1, b: [2, 3]}", "null"]),
        ("'a,b',it's,\"c\\\",]\"", ["'a,b'", "it's", '"c\\",]"']),
        ("'it''s, so',x", ["'it''s, so'", "x"]),
    ],
)
def test_values_are_split_at_the_outer_commas(text, values):
    assert split_values(text) == values


def check(root, varied, *assignments, name="s", halving=True):
    with chdir(root):
        return check_sweep(make_grid(varied, overrides(list(assignments)), None), name, halving, [])


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_a_grid_has_every_combination_and_each_trial_its_own_stops(root):
    checked = check(
        root, ["train.lr=1e-3,0.01", "train.batch_size=1,2"], "train.steps=null", "train.epochs=5"
    )
    assert [(trial.name, *trial.values.values(), trial.stops) for trial in checked.sweep.trials] == [
        ("s-1", 0.001, 1, [46, 115]),
        ("s-2", 0.001, 2, [24, 58]),
        ("s-3", 0.01, 1, [46, 115]),
        ("s-4", 0.01, 2, [24, 58]),
    ]
    assert any("equal shares" in finding.message for finding in checked.findings)
    assert not (root / "runs").exists()


@pytest.mark.parametrize(
    ("varied", "assignments", "words"),
    [
        (["train.lr"], [], "lacks a key or a value"),
        (["train.lr=1e-3,"], [], "lacks a key or a value"),
        (["train.lr=1e-3"], [], "only one combination"),
        (["train.lr=1e-3,0.001"], [], "train.lr=0.001 twice"),
        (["train.lr=1,2", "train.lr=3"], [], "varied twice"),
        (["train.lr=1,2"], ["train.lr=3"], "also set by --set"),
        (["train.lrr=1,2"], [], "--vary: train.lrr"),
        (["train.lr=1e-3,-1"], [], "--vary: train.lr"),
        ([f"{key}=1,2,3,4,5,6,7" for key in ("seed", "train.lr", "lora.rank")], [], "343 combinations"),
        (["train.lr=1,2"], ["stages={a: {}}"], "one stage at a time"),
        (["train.lr=1,2"], ["data.eval_fraction=0"], "no rows are held out"),
        (["deepspeed.offload=none,all"], [], "deepspeed.offload=all: .* does nothing at ZeRO stage 2"),
        (["seed=0,1"], [], "seed: changes the held-out rows"),
        (["data.eval_fraction=0.1,0.3"], BY_EXACT, "changes the held-out rows"),
        (["data.train_on_prompt=false,true"], [], "changes the tokens"),
        (["eval.max_new_tokens=4,8"], [], "decides how the trials are scored"),
        (["train={lr: 1, eval_every: 1},{lr: 2}"], [], "eval_every: decides how"),
        (["train.epochs=1,2"], [], "no effect while train.steps is set"),
        (["dpo.beta=0.1,0.2"], [], "no effect under the objective sft"),
        (["dpo.beta=0.1,0.2"], ["objective=dpo"], "changes what the evaluation's loss measures"),
        (["grpo.kl_coef=0,0.1"], ["objective=grpo"], "changes what the evaluation's loss measures"),
    ],
)
def test_a_grid_that_cannot_be_trained_or_ranked_is_refused_before_any_run(root, varied, assignments, words):
    with pytest.raises(WorkbenchError, match=words):
        check(root, varied, *assignments)
    assert not (root / "runs").exists()


def test_the_advised_settings_make_such_trials_comparable(root):
    write_rows(root / "held.jsonl", ragged_rows(4))
    assert len(check(root, ["seed=0,1"], "data.eval=held.jsonl").projects) == 2
    assert len(check(root, ["data.train_on_prompt=false,true"], *BY_EXACT).projects) == 2


def test_only_the_same_command_continues_a_sweep(root):
    varied = ["train.lr=1e-3,2e-3,3e-3"]
    checked = check(root, varied, name="sweep-1")
    checked.sweep.rung = 1
    checked.sweep.write()
    create(checked.projects["sweep-1-1"], "sweep-1-1")

    def name_of(varied):
        with chdir(root):
            return choose_name(make_grid(varied, [], None), None, halving=True)[0]

    assert (name_of(["train.lr=0.001,0.002,0.003"]), name_of(["train.lr=1,2"])) == ("sweep-1", "sweep-2")
    assert check(root, varied, "train.micro_batch_size=1", name="sweep-1").sweep.rung == 1
    with pytest.raises(WorkbenchError, match=r"began with --vary train.lr=0.001,0.002,0.003"):
        check(root, ["train.lr=1e-3,2e-3"], name="sweep-1")
    with pytest.raises(WorkbenchError, match=r"train.steps was 10, and is now 11"):
        check(root, varied, "train.steps=11", name="sweep-1")
    with pytest.raises(WorkbenchError, match=r"eval.patience was 0"):
        check(root, varied, "eval.patience=1", name="sweep-1")
    with pytest.raises(WorkbenchError, match="began without --no-halving"):
        check(root, varied, name="sweep-1", halving=False)
    write_rows(root / "data/train.jsonl", ragged_rows(25))
    with pytest.raises(WorkbenchError, match="its data or its model has changed"):
        check(root, varied, name="sweep-1")


@pytest.mark.parametrize("taken", ["s", "s-2"])
def test_a_sweep_takes_no_other_runs_name(root, taken):
    create(project_at(root), taken)
    with pytest.raises(WorkbenchError, match=f"a run named {taken} exists"):
        check(root, ["train.lr=1,2"])


def test_gpus_are_named_within_the_users_selection(monkeypatch):
    three = Hardware(gpus=("H100",) * 3)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert gpu_ids(three) == ["0", "1", "2"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-ab,2,-1,3")
    assert (gpu_ids(three), gpu_ids(Hardware())) == (["5", "GPU-ab", "2"], [])


def test_no_two_trials_share_a_gpu_or_the_cpu(root):
    auto, two = project_at(root), project_at(root, {"launch.nproc": 2})
    gpus = ["4", "5", "6"]
    assert [with_one_gpu(project, gpus).settings.launch.nproc for project in (auto, two)] == [1, 2]
    assert allot(auto, gpus, [["4"], ["6"]]) == ["5"]
    assert allot(two, gpus, [["5"]]) == ["4", "6"]
    assert allot(two, gpus, [["4", "5"]]) is None
    assert (allot(two, [], []), allot(auto, [], [[]])) == ([], None)
