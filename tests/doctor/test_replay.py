"""Real runs that die, each replayed to its cause."""

import json
import shutil
import statistics

import pytest

from tests.doctor.planted import POISON, SAFE, alarms, changed, overflowing, poisoned, verdicts
from tests.projects import create, project_at, ragged_rows, save_gpt2
from tests.worker.faults import EVERY_STEP, Faults
from tests.worker.many import train_all

pytestmark = pytest.mark.slow

FP16 = {"dtype": "fp16", "train.steps": 12, "train.max_skipped_steps": 3, "data.eval_fraction": 0}
GENTLE = {"deepspeed.overrides": {"fp16": {"initial_scale_power": 4}}}
STEEP = {"train.warmup": 0, "train.schedule": "constant"}
POISONED_LINES = {3, 7, 8, 12, 20}


@pytest.fixture(scope="module")
def runs(root):
    rows = [
        row | {"prompt": POISON} if line in POISONED_LINES else row
        for line, row in enumerate(ragged_rows(), 1)
    ]
    (root / "some.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    some = GENTLE | {"model": poisoned(root), "data.train": "some.jsonl", "train.lr": 1e-5}
    big = overflowing(root)
    save_gpt2(root, "gpt2", n_embd=12, n_layer=1)
    cases = {
        "overflow": {"model": big},
        "overflow-lora": {"model": big, "lora.rank": 2},
        "unrepresentable": {"model": changed(root, "huge", {"model.layers.0.mlp.down_proj.weight": 1e7})},
        "rows": some | {"train.max_skipped_steps": 2},
        "one-row": some | {"train.max_skipped_steps": 1, "train.batch_size": 1, "train.steps": 24},
        "diverged": GENTLE | STEEP | {"train.lr": 30},
        "high-scale": {"deepspeed.overrides": {"fp16": {"initial_scale_power": 40}}, "train.steps": 3},
        "always-inf-gradient": {
            "dtype": "fp32",
            "model": "gpt2",
            "train.dropout": 0.3,
            "train.micro_batch_size": 1,
        },
        "healthy": {
            "deepspeed.overrides": {"fp16": {"initial_scale_power": 24}},
            "train.lr": 0,
            "train.steps": 16,
        },
    }
    attempts = [create(project_at(root, FP16 | own), name) for name, own in cases.items()]
    return train_all(attempts, root, faults={"always-inf-gradient": Faults(inf_gradient_at=EVERY_STEP)})


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("overflow", "model.layers.1.mlp"),
        ("overflow-lora", "model.layers.1.mlp"),
        ("unrepresentable", "model.layers.0.mlp.down_proj"),
    ],
)
def test_a_model_that_overflows_fp16_blames_the_dtype(doctor, runs, name, module):
    assert f"`wb doctor run:{name}`" in runs[name].summary()["error"]
    report = doctor(f"run:{name}", expect=1)
    assert report["replay"] == {
        "run": name,
        "step": 3,
        "dtype": "fp16",
        "loss": None,
        "cause": "dtype",
        "rows": [],
    }
    assert (verdicts(report), alarms(report)) == (SAFE | {"fp16": (False, module)}, [("error", module)])
    assert report["recommended"] == "bf16"
    assert "torch.nn.MultiheadAttention" not in [finding["where"] for finding in report["findings"]]


@pytest.mark.parametrize("name", ["rows", "one-row"])
def test_rows_with_a_token_that_overflows_are_named(doctor, runs, name):
    replay = doctor(f"run:{name}", expect=1)["replay"]
    kept = json.loads((runs[name].run.replay / "step.json").read_text())["examples"]
    in_step, named = {row["line"] for row in kept} & POISONED_LINES, {row["line"] for row in replay["rows"]}
    assert (replay["cause"], {row["file"] for row in replay["rows"]}) == ("rows", {"some.jsonl"})
    assert set() < in_step <= named <= POISONED_LINES


def test_a_learning_rate_that_ruins_the_weights_is_not_blamed_on_the_dtype(doctor, runs):
    assert (runs["diverged"].status, runs["diverged"].metrics[0]["skipped"]) == ("failed", False)
    report = doctor("run:diverged", expect=1)
    assert (report["replay"]["cause"], report["recommended"]) == ("weights", None)
    assert "train.lr" in report["findings"][-1]["fix"]


def test_a_loss_scale_that_had_no_time_to_come_down(doctor, runs):
    report = doctor("run:high-scale", expect=1)
    assert (report["replay"]["cause"], verdicts(report)) == ("dtype", SAFE)
    assert "2^38" in report["findings"][-1]["message"]
    assert "initial_scale_power" in report["findings"][-1]["fix"]


def test_a_failure_from_outside_the_model_is_not_given_a_cause(doctor, runs):
    report = doctor("run:always-inf-gradient")
    assert (report["replay"]["cause"], alarms(report)) == (None, [("warning", "step 3")])
    # Four micro-batches with dropout give the run's own loss only if they draw the run's own random numbers.
    assert report["replay"]["loss"] == pytest.approx(runs["always-inf-gradient"].last("loss"), rel=1e-6)


def test_a_finished_run_is_examined_and_its_loss_scale_foreseen(doctor, runs):
    report = doctor("run:healthy")
    assert (report["replay"], report["data"], verdicts(report)) == (None, "data/train.jsonl", SAFE)
    settled = statistics.mode(step["loss_scale"] for step in runs["healthy"].metrics if not step["skipped"])
    assert settled < 2**24
    assert settled / 2 <= report["dtypes"]["fp16"]["loss_scale"] <= settled * 2


def test_a_run_is_replayed_away_from_its_project(doctor, runs, tmp_path):
    run = shutil.copytree(runs["overflow"].run.path, tmp_path / "copy")
    job = run / "attempts/1/job.json"
    job.write_text(json.dumps(json.loads(job.read_text()) | {"project": "/gone", "model": "/gone/model"}))
    assert doctor("run:./copy", cwd=tmp_path, expect=1)["replay"]["cause"] == "dtype"
    (run / "replay/step.json").write_text('{"attempt": 1, "step": 3}')
    assert "step.json: damaged" in doctor("run:./copy", cwd=tmp_path, expect=2)
