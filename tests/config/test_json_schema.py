"""An editor that reads the JSON Schema must agree with wb about a file."""

import json

import pytest
import yaml
from jsonschema import Draft7Validator

from tests.cli import call
from workbench.config.document import Document
from workbench.config.explain import leaf_keys
from workbench.config.json_schema import json_schema
from workbench.config.project import build, build_stages
from workbench.config.recipes import RECIPES
from workbench.config.schema import Settings
from workbench.errors import WorkbenchError

EDITOR = Draft7Validator(json_schema())

ACCEPTED = [
    "",
    "version: '1'\nobjective: DPO\ndtype: BFloat16\nmodel: 007",
    "train:\nlora:\ndeepspeed: {overrides: }\nstages:",
    "train: {lr: 1e-4, steps: '20', packing: 'no', micro_batch_size: Auto, tiled_mlp: true, dropout: null}",
    "data: {train: [a.csv, {path: b.csv, weight: 2, columns: {prompt: 1}}], add_tokens: <a>, format: }",
    "lora: {targets: q_proj, modules_to_save: null, rank: 8}",
    "grpo: {rewards: [Exact, 'a.py:b', {pattern: '####', weight: 0.2}, {check: math}]}",
    "eval: {metrics: json}",
    "eval: {metrics: {function: 'a.py:b', name: mine}}",
    "launch: {nproc: 2, slurm: {account: 0123, time: '4:00:00', exclusive: true, mem: 1.5}}",
    "stages: {a: , b: {model: 'run:a', train: {lr: 0.1}, data: }}",
]
REFUSED = [
    "trian: {}",
    "version: 2",
    "objective: dop",
    "dtype: fp8",
    "train: {batchsize: 2}",
    "train: {lr: fast}",
    "train: {lr: -1}",
    "train: {batch_size: true}",
    "train: {batch_size: 1.5}",
    "train: {dropout: 1}",
    "train: {packing: perhaps}",
    "deepspeed: {zero_stage: 4}",
    "data: {eval_fraction: 1}",
    "data: {columns: {promt: a}}",
    "data: {train: [{file: a.csv}]}",
    "eval: {metrics: [exat]}",
    "stages: {a: {train: {lrr: 1}}}",
    "stages: {a: {stages: {}}}",
]


def wb_accepts(root, text):
    try:
        build(root, Document(text, "wb.yaml"))
        build_stages(root, Document(text, "wb.yaml"))
    except WorkbenchError:
        return False
    return True


@pytest.mark.parametrize("text", ACCEPTED + REFUSED)
def test_the_schema_and_wb_agree(tmp_path, text):
    assert EDITOR.is_valid(yaml.safe_load(text)) == wb_accepts(tmp_path, text) == (text in ACCEPTED)


def test_the_schema_is_valid_accepts_the_defaults_and_explains_every_key():
    schema = json_schema()
    Draft7Validator.check_schema(schema)
    EDITOR.validate(Settings().model_dump())
    for key in leaf_keys():
        described = schema
        for part in key.split("."):
            if "$ref" in described:
                described = schema["$defs"][described["$ref"].rpartition("/")[2]]
            described = described["properties"][part]
        assert described["description"], key


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_new_project_names_a_schema_that_accepts_it(monkeypatch, capsys, tmp_path, recipe):
    assert call(monkeypatch, capsys, tmp_path, "init", "--recipe", recipe, "--model", "tiny")[0] == 0
    assert call(monkeypatch, capsys, tmp_path, "config", "set", "seed", "1")[0] == 0
    text = (tmp_path / "wb.yaml").read_text()
    name = text.splitlines()[0].removeprefix("# yaml-language-server: $schema=")
    Draft7Validator(json.loads((tmp_path / name).read_text())).validate(yaml.safe_load(text))


def test_an_existing_project_gains_one_line(monkeypatch, capsys, tmp_path):
    (tmp_path / "wb.yaml").write_bytes(b"seed: 1 # mine\r\n")
    for _ in range(2):
        assert call(monkeypatch, capsys, tmp_path, "config", "schema", "--write")[0] == 0
    expected = b"# yaml-language-server: $schema=wb.schema.json\r\nseed: 1 # mine\r\n"
    assert (tmp_path / "wb.yaml").read_bytes() == expected
    printed = call(monkeypatch, capsys, tmp_path, "config", "schema")[1]
    assert json.loads(printed) == json.loads((tmp_path / "wb.schema.json").read_text())
