"""What is examined for each way of calling the doctor, and how the report reads."""

import json
import math
import shutil
from dataclasses import replace

import pytest

from tests.cli import call
from tests.doctor.planted import SAFE, alarms, changed, overflowing, verdicts
from tests.projects import create, project_at, write_project
from workbench.doctor import machine
from workbench.doctor.report import Machine, Verdict
from workbench.doctor.verdict import recommend
from workbench.nn.losses import NextTokenLoss
from workbench.objectives import OBJECTIVES
from workbench.runs.job import Job
from workbench.runs.layout import Run

ONE = ("--batches", 1)


class HalvedLoss(NextTokenLoss):
    def __call__(self, outputs):
        loss = super().__call__(outputs)
        return replace(loss, total=loss.total / 2)


@pytest.fixture(scope="module")
def pairs(root):
    rows = ({"prompt": f"q{n}", "chosen": "yes" * (n + 1), "rejected": "no way"} for n in range(8))
    (root / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "pairs.jsonl"


def notes(report):
    return {finding["where"] for finding in report["findings"] if finding["level"] == "note"}


def test_with_no_project_it_uses_built_in_text_and_says_so(doctor, root, tmp_path):
    report = doctor("tiny", *ONE, cwd=tmp_path)
    assert (report["data"], verdicts(report), "data" in notes(report)) == ("built-in text", SAFE, True)
    assert not list(tmp_path.iterdir())
    report = doctor("tiny", *ONE, "--data", root / "data/train.jsonl", cwd=tmp_path)
    assert (report["data"].endswith("train.jsonl"), "data" in notes(report)) == (True, False)


@pytest.mark.parametrize("objective", ["reward", "dpo"])
def test_pairs_send_a_gradient_through_the_whole_model(doctor, pairs, objective):
    report = doctor(*ONE, "--data", pairs, objective=objective)
    assert (verdicts(report), alarms(report)) == (SAFE, [])
    assert report["dtypes"]["fp32"]["loss"] == pytest.approx(math.log(2), abs=0.01)
    modules = report["dtypes"]["bf16"]["modules"]
    assert ("score" in modules, "lm_head" in modules) == (objective == "reward", objective == "dpo")
    assert 0 < modules["model.layers.0.mlp.up_proj"]["gradient_error"] < 0.05


def test_an_objective_that_samples_is_examined_with_the_stand_in_loss_of_its_row(doctor, monkeypatch):
    def examined():
        report = doctor(*ONE, objective="grpo", grpo__rewards="exact", grpo__max_new_tokens=2)
        (note,) = (finding["message"] for finding in report["findings"] if finding["where"] == "objective")
        return report["dtypes"]["fp32"]["loss"], note

    loss, note = examined()
    assert "NextTokenLoss stood in for the loss of grpo" in note
    monkeypatch.setitem(OBJECTIVES, "grpo", replace(OBJECTIVES["grpo"], loss=f"{__name__}:HalvedLoss"))
    halved, note = examined()
    assert (halved, "HalvedLoss stood in" in note) == (loss / 2, True)


def test_under_lora_only_the_adapter_has_gradients(doctor):
    report = doctor(*ONE, lora__rank=2, lora__targets="q_proj")
    trained = [name for name, of in report["dtypes"]["bf16"]["modules"].items() if of["gradient_error"]]
    assert trained == [f"model.layers.{layer}.self_attn.q_proj.lora_B.default" for layer in (0, 1)]
    assert alarms(report) == []


@pytest.mark.slow
def test_a_stage_has_its_own_objective_and_data(doctor, pairs):
    stages = f"{{first: {{}}, second: {{objective: dpo, model: 'run:first', data: {{train: {pairs}}}}}}}"
    report = doctor(*ONE, stages=stages)
    assert (report["objective"], "stages" in notes(report)) == ("sft", True)
    report = doctor(*ONE, "--stage", "second", stages=stages)
    assert (report["objective"], report["data"], "stages" in notes(report)) == ("dpo", pairs, False)


def test_a_run_with_no_model_of_its_own_is_examined_as_it_started_and_says_why(doctor, tmp_path):
    def note():
        report = doctor("run:a", *ONE, cwd=moved)
        return next(finding["message"] for finding in report["findings"] if finding["where"] == "run a")

    first = write_project(tmp_path / "first")
    attempt = create(project_at(first, {"model": changed(first, "base", {}), "train.batch_size": 1}), "a")
    job, moved = Job.read(attempt), first.rename(tmp_path / "moved")
    assert note().startswith("has not finished, so these are the weights that it started from")

    attempt = Run(moved / "runs/a").attempts()[0]
    external = replace(job, settings={"objective": "external"}, data={}, model="base")
    external.write(attempt)
    assert note().startswith("was written by another trainer, so these are the weights that it started from")
    replace(external, model=str(first / "base")).write(attempt)
    assert "one of its checkpoints" in doctor("run:a", cwd=moved, expect=2)


def test_bad_input_gets_a_message(doctor, root, tmp_path):
    assert "no wb.yaml" in doctor(cwd=tmp_path, expect=2)
    assert "no run 'gone'" in doctor("run:gone", expect=2)
    assert "no file gone.jsonl" in doctor("--data", "gone.jsonl", expect=2)
    weights = root / changed(root, "cut", {}) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    assert "cut: cannot be loaded" in doctor("cut", expect=2)


def test_a_model_too_large_for_the_machine_is_refused_before_it_is_loaded(doctor, root):
    config = root / changed(root, "vast", {}) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 10**10}))
    assert "vast: takes 15,360.0 GB in fp32" in doctor("vast", expect=2)


def test_the_report_fits_80_columns_and_ends_with_the_verdict(monkeypatch, capsys, root):
    shutil.move(root / overflowing(root), root / "[red]big")
    monkeypatch.setattr("workbench.commands.common.output.out._width", 80)
    code, out, err = call(monkeypatch, capsys, root, "doctor", "[red]big", *ONE, "--set", "dtype=fp16")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert (code, err, max(map(len, out.splitlines())), lines[0]) == (1, "", 80, "model [red]big")
    assert any(line.startswith("fp16 ✗ unsafe") for line in lines)
    assert any(line.startswith("error: model.layers.1.mlp: overflows fp16") for line in lines)
    assert (lines[-1].startswith("Use "), "fix: wb config set dtype bf16" in lines[-5:]) == (True, True)


@pytest.mark.parametrize(
    ("device", "native", "troubled", "choice"),
    [
        ("GPU", "bf16 fp16", "", "bf16"),
        ("GPU", "bf16 fp16", "bf16", "fp16"),
        ("GPU", "fp16", "", "fp16"),
        ("GPU", "fp16", "fp16", "fp32"),
        ("CPU", "fp16", "", "fp32"),
        ("CPU", "bf16", "", "bf16"),
        ("GPU", "bf16 fp16", "bf16 fp16", "fp32"),
    ],
)
def test_the_fastest_dtype_with_no_problem_is_recommended(device, native, troubled, choice):
    found = {name: Verdict(problem="little headroom" if name in troubled else None) for name in SAFE}
    assert recommend(found, frozenset(native.split()), device)[0] == choice


def test_a_missing_compiler_and_a_small_disk_are_reported():
    def findings(free, compiler):
        here = Machine(["CPU"], ["fp32"], 1, free, {}, {"c++": compiler})
        return [(f.level, f.where) for f in machine.findings(here, 10**9, "bf16", 3)]

    assert findings(71 * 10**9, "/usr/bin/c++") == []
    assert findings(69 * 10**9, None) == [("note", "compiler"), ("warning", "disk")]
