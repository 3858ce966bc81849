"""What the plan does to spare traffic between GPUs. tests/simulation checks the bytes themselves."""

import json
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from tests.cli import call
from tests.memory.test_gpu_peak import COUNT_8B, machine, option, project
from workbench.ds.plan import MIN_LIVE_PARAMETERS
from workbench.hardware import Hardware
from workbench.launch.reduction import with_kept_reduction
from workbench.memory.networks import workload_of
from workbench.memory.recommend import advise

FULL = {"train.batch_size": 256, "train.gradient_checkpointing": True}
LORA = {"train.batch_size": 256, "lora.rank": 16}
ZERO3 = FULL | {"deepspeed.zero_stage": 3}
LAYER_8B = 218_112_000


@pytest.mark.parametrize(
    ("changes", "hardware", "expected"),
    [
        (FULL, machine(8, 80), True),
        (LORA, machine(8, 40), True),
        (FULL, machine(8, 48), False),  # no room
        (FULL, machine(8, 0), False),  # nobody knows
        (FULL | {"train.batch_size": 8}, machine(8, 80), False),  # a single micro-batch
        (FULL | {"deepspeed.reduce_once": False}, machine(8, 80), False),
        (FULL | {"deepspeed.reduce_once": True}, machine(8, 48), True),
        (LORA, machine(1, 80), False),
        (LORA | {"launch.nproc": 2}, Hardware(host_memory=1 << 40), False),
        (ZERO3 | {"deepspeed.reduce_once": True}, machine(8, 80), False),
    ],
)
def test_gradients_are_reduced_once_where_there_is_room(tmp_path, changes, hardware, expected):
    assert option(project(tmp_path, changes), hardware).plan.reduce_once == expected


@pytest.mark.parametrize("gib", range(40, 100, 10))
def test_auto_changes_neither_the_micro_batches_nor_the_verdict(tmp_path, gib):
    changes = FULL | {"eval.metrics": ["exact"]}
    auto = option(project(tmp_path, changes), machine(8, gib))
    off = option(project(tmp_path, changes | {"deepspeed.reduce_once": False}), machine(8, gib))
    assert (replace(auto.plan, reduce_once=False), auto.fits) == (off.plan, off.fits)
    reductions = 1 if auto.plan.reduce_once else off.estimate.micro_batches
    assert auto.estimate.sent_bytes == (reductions * 8 + 2) * COUNT_8B * 7 / 8


def test_a_run_that_reduced_each_micro_batch_goes_on_so_on_as_many_ranks(tmp_path):
    now = project(tmp_path, FULL)
    plan = option(now, machine(8, 80)).plan

    def resumed(earlier_plan, deepspeed, checkpoints=(1,)):
        job = SimpleNamespace(settings={"deepspeed": deepspeed}, plan={"world_size": 8} | earlier_plan)
        earlier = SimpleNamespace(job=job, run=SimpleNamespace(checkpoints=lambda: checkpoints))
        return option(with_kept_reduction(now, plan, earlier), machine(8, 80)).plan.reduce_once

    assert not resumed({}, {})  # a run of the first release
    assert not resumed({"reduce_once": False}, {"reduce_once": "auto"})
    assert resumed({"reduce_once": True}, {"reduce_once": "auto"})
    assert resumed({"reduce_once": False}, {"reduce_once": False})
    assert resumed({"world_size": 4}, {})
    assert resumed({}, {}, checkpoints=())


def test_the_limit_on_gathered_weights_is_sized_to_the_model_where_there_is_room(tmp_path):
    def limit(changes, gib):
        return option(project(tmp_path, ZERO3 | changes), machine(8, gib)).plan.live_parameters

    assert limit({}, 80) == pytest.approx(5e8 + LAYER_8B, rel=1e-5)
    assert limit({}, 16) == MIN_LIVE_PARAMETERS
    assert limit({"deepspeed.overrides.zero_optimization.max_live_parameters": 7}, 80) == MIN_LIVE_PARAMETERS


def test_stage_3_gathers_the_policy_to_sample_where_there_is_room_and_no_limit_forbids_it(tmp_path):
    def planned(changes, gib):
        return option(project(tmp_path, ZERO3 | {"train.batch_size": 8} | changes), machine(8, gib))

    grpo = {"objective": "grpo"}
    gathered = planned(grpo, 80)
    limited = planned(grpo | {"deepspeed.overrides.zero_optimization.max_live_parameters": 1e9}, 80)
    assert gathered.plan.gather_to_sample and not limited.plan.gather_to_sample
    assert gathered.estimate.sent_bytes < limited.estimate.sent_bytes / 4
    assert not planned(grpo, 32).plan.gather_to_sample
    assert not planned({}, 80).plan.gather_to_sample


def test_config_render_shows_that_limit(tmp_path, monkeypatch, capsys):
    project(tmp_path, {})
    with patch("workbench.commands.config.detect", return_value=machine(8, 80)):
        _, printed, _ = call(monkeypatch, capsys, tmp_path, "config", "render", "--zero", "3")
    assert json.loads(printed)["zero_optimization"]["stage3_max_live_parameters"] > 5e8 + LAYER_8B


def advice_for(root, changes, hardware):
    planned = project(root, changes)
    return advise(planned, workload_of(planned), hardware)


@pytest.mark.parametrize(
    ("changes", "gib", "advised"),
    [
        ({}, 80, ["deepspeed.reduce_once true"]),
        (
            {"train.micro_batch_size": 1},
            64,
            ["train.gradient_checkpointing true", "train.micro_batch_size auto"],
        ),
    ],
)
def test_the_advice_leaves_a_choice_that_reduces_after_many_micro_batches(tmp_path, changes, gib, advised):
    advice = advice_for(tmp_path, {"train.batch_size": 256} | changes, machine(8, gib))
    assert advice.current.fits
    assert advice.commands(advice.current.project) == [f"wb config set {each}" for each in advised]
    assert advice.fastest.estimate.sent_bytes < advice.current.estimate.sent_bytes / 3


def test_the_advice_keeps_a_choice_whose_traffic_is_slight(tmp_path):
    advice = advice_for(tmp_path, LORA | {"deepspeed.reduce_once": False}, machine(8, 80))
    assert advice.current.estimate.micro_batches > 1
    assert advice.fastest.project.settings == advice.current.project.settings
