"""Learning in every dtype, and steps that are not finite."""

import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.projects import create, project_at, write_project
from tests.worker.faults import EVERY_STEP, Faults
from tests.worker.many import train_all
from workbench.dtypes import DTYPES
from workbench.models.locate import locate_model

pytestmark = pytest.mark.slow

ENGINES = [("fp32", 0), ("fp32", 2), ("bf16", 1), ("bf16", 2), ("bf16", 3), ("fp16", 2)]
GENTLE_SCALE = {"deepspeed.overrides": {"fp16": {"initial_scale_power": 8}}}
ONE_ROW = {"data.train": "hi.jsonl", "data.eval_fraction": 0}
ACCUMULATING = [(1, "none"), (2, "none"), (3, "none"), (1, "optimizer"), (2, "optimizer"), (3, "all")]


def changed_tiny(root, name, change):
    shutil.copytree(locate_model(project_at(root)), root / name)
    weights = load_file(root / name / "model.safetensors")
    change(weights)
    save_file(weights, root / name / "model.safetensors", {"format": "pt"})
    return name


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = write_project(tmp_path_factory.mktemp("precision"))
    (root / "hi.jsonl").write_text('{"instruction": "Say hi", "input": "", "output": "hi"}\n')
    (root / "short.jsonl").write_text('{"prompt": "a", "completion": "b"}\n')

    def inflate(weights):
        for part in ("gate", "up"):
            weights[f"model.layers.0.mlp.{part}_proj.weight"] *= 1e4

    overflowing = changed_tiny(root, "overflowing", inflate)
    partial = changed_tiny(root, "partial", lambda weights: weights.pop("model.norm.weight"))
    one = {
        f"learn-{dtype}": ONE_ROW | {"dtype": dtype, "train.steps": 40, "train.lr": 0.01} for dtype in DTYPES
    }
    one |= {
        "overflow-fp16": {"model": overflowing, "dtype": "fp16", "train.steps": 30},
        "overflow-bf16": {"model": overflowing, "dtype": "bf16", "train.steps": 2},
        "high-scale": ONE_ROW
        | {"dtype": "fp16", "train.steps": 25, "train.max_skipped_steps": 3}
        | {"deepspeed.overrides": {"fp16": {"initial_scale_power": 32}}},
        "always-inf-gradient": ONE_ROW | {"dtype": "bf16", "train.steps": 5},
        "always-inf-gradient-20": ONE_ROW | {"dtype": "bf16", "train.steps": 20},
        "one-inf-gradient-saved": {
            "dtype": "bf16",
            "train.steps": 3,
            "train.save_every": 1,
            "train.keep_checkpoints": 1,
        }
        | {"data.eval_fraction": 0},
        "no-space": {},
        "ruined": ONE_ROW | {"dtype": "fp16", "train.steps": 1, "train.lr": 1e6} | GENTLE_SCALE,
        "partial": {"model": partial},
        "partial-zero3": {"model": partial, "deepspeed.zero_stage": 3},
    }
    for zero, offload in ACCUMULATING:
        for size in (1, 64):
            one[f"sum-{zero}-{offload}-{size}"] = ONE_ROW | {
                "data.train": "short.jsonl",
                "dtype": "bf16",
                "deepspeed.zero_stage": zero,
                "deepspeed.offload": offload,
                "train.steps": 1,
                "train.batch_size": size,
                "train.micro_batch_size": 1,
            }
    two = {
        f"{fault}-{dtype}-{zero}": {
            "dtype": dtype,
            "deepspeed.zero_stage": zero,
            "launch.nproc": 2,
            "train.steps": 4,
        }
        | GENTLE_SCALE
        for fault in ("one-inf-gradient", "one-nan-loss")
        for dtype, zero in ENGINES
    }
    faults = {
        "always-inf-gradient": Faults(inf_gradient_at=EVERY_STEP),
        "always-inf-gradient-20": Faults(inf_gradient_at=EVERY_STEP),
        "one-inf-gradient-saved": Faults(inf_gradient_at=(3,)),
        "no-space": Faults(disk_full=True),
    }
    for dtype, zero in ENGINES:
        faults[f"one-inf-gradient-{dtype}-{zero}"] = Faults(inf_gradient_at=(3,))
        faults[f"one-nan-loss-{dtype}-{zero}"] = Faults(nan_loss_at=(3,))
    found = {}
    for cases in (one, two):
        attempts = [create(project_at(root, changes), name) for name, changes in cases.items()]
        found |= train_all(attempts, root, faults=faults)
    return found


@pytest.mark.parametrize("dtype", DTYPES)
def test_tiny_learns_a_completion_and_when_to_stop(runs, dtype):
    run = runs[f"learn-{dtype}"]
    assert run.last("loss") < 0.1
    tokenizer = AutoTokenizer.from_pretrained(run.run.model)
    model = AutoModelForCausalLM.from_pretrained(run.run.model)
    assert model.dtype == getattr(torch, DTYPES[dtype].torch_name)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Say hi"}], add_generation_prompt=True, return_tensors="pt"
    )
    answer = model.generate(**prompt, max_new_tokens=10)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "hi<|end|>"


@pytest.mark.parametrize(("zero", "offload"), ACCUMULATING)
def test_gradients_of_many_micro_batches_are_not_summed_in_bf16(runs, zero, offload):
    # 64 passes over one row, each scaled by an exact 1/64, add up to that row's gradient in fp32 only.
    once, many = (runs[f"sum-{zero}-{offload}-{size}"].last("grad_norm") for size in (1, 64))
    assert many == pytest.approx(once, rel=1e-5)


@pytest.mark.parametrize("fault", ["one-inf-gradient", "one-nan-loss"])
@pytest.mark.parametrize(("dtype", "zero"), ENGINES)
def test_a_bad_step_on_one_rank_is_skipped_and_reported(runs, fault, dtype, zero):
    run = runs[f"{fault}-{dtype}-{zero}"]
    assert [entry["skipped"] for entry in run.metrics] == [False, False, True, False]
    assert (run.status, run.summary()["skipped_steps"]) == ("finished", 1)
    assert math.isfinite(run.last("loss"))
    assert all(tensor.isfinite().all() for tensor in load_file(run.run.model / "model.safetensors").values())


def test_a_model_that_overflows_fp16_fails_with_advice(runs):
    run = runs["overflow-fp16"]
    assert (run.status, run.skipped) == ("failed", 20)
    assert "20 steps in a row" in run.summary()["error"]
    assert "bf16 or fp32" in run.summary()["error"]
    assert (runs["overflow-bf16"].status, runs["overflow-bf16"].skipped) == ("finished", 0)


def test_a_loss_scale_that_starts_too_high_comes_down(runs):
    run = runs["high-scale"]
    assert run.status == "finished"
    assert [entry["loss_scale"] for entry in run.metrics[:3]] == [2**32, 2**31, 2**30]
    assert run.skipped > 10
    assert run.last("loss") < run.metrics[0]["loss"]


def test_the_checkpoint_after_an_infinite_gradient_is_finite(runs):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    run = runs["one-inf-gradient-saved"]
    assert (run.metrics[-1]["skipped"], list(run.run.checkpoints())) == (True, [3])
    masters = get_fp32_state_dict_from_zero_checkpoint(run.run.checkpoint_folder)
    assert all(tensor.isfinite().all() for tensor in masters.values())


def test_too_little_disk_space_is_found_before_the_first_step(runs):
    assert (runs["no-space"].step, "not enough disk space" in runs["no-space"].outcome.error) == (0, True)


@pytest.mark.parametrize(("name", "steps"), [("always-inf-gradient", 5), ("always-inf-gradient-20", 20)])
def test_a_run_that_applied_no_update_is_no_success(runs, name, steps):
    run = runs[name]
    assert (run.status, run.skipped) == ("failed", steps)
    assert not run.run.model.exists()


def test_weights_that_are_not_finite_are_not_saved(runs):
    run = runs["ruined"]
    assert "weights are not finite" in run.summary()["error"]
    assert not run.run.checkpoints()
    assert any(row["nonfinite"] for row in run.parameters()[1])


@pytest.mark.parametrize("name", ["partial", "partial-zero3"])
def test_missing_weights_are_refused(runs, name):
    assert "model.norm.weight" in runs[name].summary()["error"]
