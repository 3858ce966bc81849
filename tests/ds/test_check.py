import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.cli import call, wb
from tests.projects import write_project
from workbench.commands.starting import Start
from workbench.config import starter
from workbench.config.project import Override
from workbench.ds.lint import keys
from workbench.ds.lint.check import check, check_file
from workbench.errors import WorkbenchError
from workbench.launch.cluster import Cluster
from workbench.launch.prepare import resolve_inputs

BASE = {"train_batch_size": 8, "zero_optimization": {"stage": 2}}


@pytest.fixture
def found(tmp_path):
    def findings(content, world_size=None):
        text = content if isinstance(content, str) else json.dumps(BASE | content, indent=1)
        (tmp_path / "ds.json").write_bytes(text.encode())
        return check_file(tmp_path / "ds.json", world_size)

    return findings


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    return lambda *arguments: call(monkeypatch, capsys, tmp_path, "config", *arguments)


def zero(stage, **more):
    return {"zero_optimization": {"stage": stage, **more}}


SAVES = {"stage3_gather_16bit_weights_on_model_save": True}


@pytest.mark.parametrize(
    ("content", "level", "where", "words"),
    [
        (
            {"optimizer": {"type": "Adam", "params": {"lr": 10**400}}},
            "error",
            "optimizer.params.lr",
            "finite",
        ),
        ({"gradient_cliping": 1}, "error", "gradient_cliping", "Did you mean gradient_clipping?"),
        ({"data_types": {"grad_acum_dtype": "fp32"}}, "error", "data_types.grad_acum_dtype", "ignores it"),
        ({"fp16": {"Enabled": True}}, "error", "fp16.Enabled", "refuses it. Did you mean enabled?"),
        ({"overlap_comm": True}, "error", "overlap_comm", "belongs under zero_optimization"),
        (zero(2, gradient_clipping=1), "error", "zero_optimization.gradient_clipping", "at the top level"),
        ({"optimizer": {"type": "Adam", "lr": 1}}, "error", "optimizer.lr", "under optimizer.params"),
        ({"fp16.enabled": True}, "error", "fp16.enabled", "dots do not nest"),
        ({"amp": {"enabled": False}}, "error", "amp", "removed"),
        ({"my_framework": {"a": 1}}, "warning", "my_framework", "unknown key"),
        ({"comment": "mine"}, "warning", "comment", "unknown key"),
        ({"seed": 1}, "warning", "seed", "unknown key"),
        ({"gradient_clipping": -1}, "error", "gradient_clipping", "at least 0"),
        ({"prescale_gradients": "false"}, "error", "prescale_gradients", "true or false"),
        ({"communication_data_type": "bfp16"}, "error", "communication_data_type", "Did you mean bf16?"),
        ({"optimizer": {"type": "AdamV"}}, "error", "optimizer.type", "Did you mean adam"),
        ({"fp16": {"enabled": True}, "bfloat16": {"enabled": True}}, "error", "fp16.enabled", "both on"),
        ({"bf16": {}, "bfloat16": {}}, "error", "bfloat16", "duplicate of bf16"),
        (zero(2, offload_param={"device": "cpu"}), "warning", "zero_optimization.offload_param", "no effect"),
        (zero(3, **SAVES, offload_param={"device": "CPU"}), "error", "device", "Did you mean cpu?"),
        (zero(3), "warning", "stage3_gather_16bit_weights_on_model_save", "save no weights"),
        (zero(0) | {"fp16": {"enabled": True}}, "error", "fp16.enabled", "silently wrong"),
        ({"torch_autocast": {"enabled": True, "dtype": "float16"}}, "error", "dtype", "silently wrong"),
        ({"bf16": {"check_grad_overflow": False}}, "warning", "check_grad_overflow", "NaN"),
        ({"bf16": {"enabled": "auto"}}, "note", "bf16.enabled", "is off"),
        (zero("auto"), "warning", "zero_optimization.stage", "means stage 0"),
        (zero(3, **SAVES, stage3_prefetch_bucket_size=3686.4), "error", "prefetch_bucket_size", "whole"),
    ],
)
def test_each_kind_of_mistake_is_the_only_finding(found, content, level, where, words):
    (finding,) = found(content)
    assert finding.level == level and finding.where.endswith(where) and words in finding.message


def test_what_is_right_has_no_finding(found):
    assert not found(zero(3, **SAVES, stage3_prefetch_bucket_size=5e8, offload_param={"device": "none"}))


def test_batch_sizes_must_multiply_out_for_the_ranks(found):
    sizes = {"train_batch_size": 256, "train_micro_batch_size_per_gpu": 2}
    (finding,) = found(sizes, 7)
    assert finding.level == "error" and "252 or 266" in finding.message
    assert not found(sizes, 8) and not found(sizes)
    sizes["gradient_accumulation_steps"] = 16
    assert not found(sizes, 8)
    assert "is 128" in found(sizes, 4)[0].message
    assert "8 data-parallel ranks only" in found(sizes)[0].message


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_finding_has_its_line_however_the_file_was_saved(found, newline):
    text = '\ufeff{\n"train_batch_size": 8, "x": "}\\":",\n"zero_optimization":\n{\n"stage": 1,\n"stage": 4}}'
    lines = [(x.line, x.where, x.message[:9]) for x in found(text.replace("\n", newline))]
    stage = "zero_optimization.stage"
    assert lines == [(2, "x", "unknown k"), (6, stage, "duplicate"), (6, stage, "is 4, but")]


def test_comments_are_read_as_deepspeed_reads_them(found):
    (finding,) = found('{\n"train_batch_size": 8, // mine\n"zero_optimization": {"stage": 1,},\n}')
    assert (finding.level, finding.line) == ("warning", 2) and "Hugging Face" in finding.message


@pytest.mark.parametrize(
    "text",
    ["", "[]", "7", '{"a": 1', '{"a": 1} }', "{/* a", '{"a": 1e999}', '{"a":' * 5000, '{"a": ' + "9" * 5000],
)
def test_text_that_cannot_be_read_is_one_error(found, text):
    assert [finding.level for finding in found(text)] == ["error"]


NAMES = st.sampled_from(
    sorted({part for key in keys.table("keys") for part in key.split(".")} | {"lr", "betas"})
)
SCALARS = st.sampled_from([None, True, False, 0, 3, -1.5, 10**400, "auto", "Adam", "WarmupLR", "cpu", ""])
VALUES = st.recursive(SCALARS, lambda x: st.lists(x, max_size=2) | st.dictionaries(NAMES, x, max_size=3))
SECTIONS = st.sampled_from(["zero_optimization", "optimizer", "scheduler", "fp16", "bf16", "data_types"])


@given(st.dictionaries(SECTIONS | NAMES, VALUES, max_size=5))
def test_any_json_gets_findings_rather_than_a_crash(config):
    assert all(finding.where and finding.message for finding in check(config, 2).findings)


def test_the_command_needs_no_project_and_no_torch(tmp_path):
    (tmp_path / "ds.json").write_text('{"train_batch_size": 8,\n"zero_optimisation": {}, "[b]\\u001b[2J": 1}')
    result = wb("config", "check", "ds.json", cwd=tmp_path, expect=1, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "error: ds.json:2: zero_optimisation: " in result.stdout and "[b]\\x1b[2J" in result.stdout
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "hjson" in modules and not modules & {"torch", "deepspeed", "transformers"}


def test_bad_usage_is_no_finding(run, tmp_path):
    assert [run("check", *x)[0] for x in ([], ["missing.json"], ["."])] == [2, 2, 2]
    write_project(tmp_path)
    assert [run("check", *x)[0] for x in ([], ["--set", "nope=1"], ["wb.yaml"])] == [0, 2, 2]


def test_a_project_is_checked_stage_by_stage_at_the_lines_that_caused_it(run, tmp_path):
    write_project(tmp_path)
    (tmp_path / "own.j2").write_text('{\n{# mine #}\n{% if true %}\n"steps_per_prnt": 1\n{% endif %}}')
    (tmp_path / "wb.yaml").write_text(
        "model: tiny\ndtype: fp32\nstages:\n  a:\n    deepspeed: {template: own.j2}\n  b:\n    model: run:a\n"
        "    deepspeed:\n      overrides:\n        prescale_gradients: true\n        fp16.enabld: auto\n"
        "    data: {eval: gone.jsonl}\n"
    )
    status, output, _ = run("check", "--json")
    places = [(x["file"], x["line"], x["where"]) for x in json.loads(output)["findings"]]
    assert status == 1
    assert places == [
        ("own.j2", 4, "steps_per_prnt"),
        ("wb.yaml", 10, "deepspeed.overrides.prescale_gradients"),
        ("wb.yaml", 11, "deepspeed.overrides.fp16.enabld"),
        ("wb.yaml", 12, "data.eval"),
    ]
    assert len(json.loads(run("check", "--json", "--stage", "a")[1])["findings"]) == 1
    status, _, errors = run("set", "deepspeed.overrides.gradient_cliping", "1")
    assert (
        status == 2 and "gradient_clipping?" in errors and "cliping" not in (tmp_path / "wb.yaml").read_text()
    )


def test_each_wrong_setting_of_wb_yaml_is_a_finding(run, tmp_path):
    (tmp_path / "wb.yaml").write_text("train:\n  lrr: 1\n  steps: -1\n")
    findings = json.loads(run("check", "--json")[1])["findings"]
    assert {(x["line"], x["where"]) for x in findings} == {(2, "train.lrr"), (3, "train.steps")}


def test_auto_bucket_sizes_follow_the_model_and_are_whole(run, tmp_path):
    write_project(tmp_path)
    automatic = "deepspeed.overrides.zero_optimization.stage3_prefetch_bucket_size=auto"
    config = json.loads(run("render", "--zero", "3", "--set", automatic)[1])
    assert config["zero_optimization"]["stage3_prefetch_bucket_size"] == 3686


def test_a_typo_that_a_stored_run_was_trained_with_does_not_stop_it_from_going_on(tmp_path):
    root = shutil.copytree(Path(__file__).parents[1] / "runs/format-1", tmp_path / "project")
    (root / "data").mkdir()
    (root / "data/train.jsonl").write_text(starter.conversations())
    typo, run = Override(("deepspeed", "overrides", "steps_per_prnt"), 5, "--set"), root / "runs/stored"
    with pytest.raises(WorkbenchError, match="steps_per_print"):
        resolve_inputs(Start.of([typo], None, str(run)), Cluster())
    trained_with = json.loads((run / "deepspeed.json").read_text()) | {"steps_per_prnt": 5}
    (run / "deepspeed.json").write_text(json.dumps(trained_with))
    inputs = resolve_inputs(Start.of([typo], None, str(run)), Cluster())
    assert inputs.deepspeed == trained_with
    assert [x.level for x in inputs.findings if "steps_per_print" in x.message] == ["warning"]
