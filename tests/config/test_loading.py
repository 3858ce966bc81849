import re
import runpy
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from workbench.commands.common.options import load_project
from workbench.config.document import MAX_VALUES, Document, dump
from workbench.config.edit import set_value
from workbench.config.explain import known_keys
from workbench.config.project import Override, build
from workbench.config.schema import Settings
from workbench.errors import WorkbenchError

CLEAN = "model: tiny  # small\ndtype: bf16\n\ntrain:\n  lr: 1e-5  # gentle\n\n# below\nseed: 3\n"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wb.yaml").write_text(CLEAN)
    return tmp_path / "wb.yaml"


def refusal(*assignments):
    with pytest.raises(WorkbenchError) as caught:
        load_project(list(assignments))
    return f"{caught.value} {caught.value.fix}"


def change(file, key, text):
    return set_value(file.parent, Override.parse(key, text, "config set"), lambda project: None)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        'version: "1"\n' + CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "---\n" + CLEAN.replace("bf16", "BFloat16").replace("1e-5", "'0.00001'") + "data:\nstages:\n",
    ],
)
def test_files_as_editors_save_them(file, text):
    file.write_bytes(text.encode())
    assert load_project().settings == Settings(model="tiny", dtype="bf16", seed=3, train={"lr": 1e-5})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "seed: 1\ntrain:\n  batchsize: 2\n",
            "wb.yaml:3: train.batchsize: unknown key Did you mean train.batch_size?",
        ),
        ("trian:\n  lr: 1\n", "wb.yaml:1: trian: unknown key Did you mean train?"),
        ("lr: 1\n", "Did you mean train.lr?"),
        ("train:\n  learning_rate: 1\n", "Did you mean train.lr?"),
        ("train.lr: 1\n", "Nest it"),
        ("seed: 1\ndtype: bf61\n", r"wb.yaml:2: dtype: 'bf61' .* Did you mean bf16?"),
        ("dtype: bfp16\n", "Did you mean bf16?"),
        ("train:\n  schedule: cosin\n", "wb.yaml:2: .* Did you mean cosine?"),
        ("train:\n  batch_size: true\n", "wb.yaml:2: train.batch_size: True should be a number"),
        ("train:\n  batch_size: 0\n", "wb.yaml:2: .* greater than or equal to 1"),
        ("train:\n  lr: .nan\n", "wb.yaml:2: train.lr"),
        ("train:\n  warmup: 2.5\n", "whole number of steps"),
        (
            "data:\n  train:\n    - path: a\n      wieght: 2\n",
            "wb.yaml:4: .* Did you mean data.train.0.weight?",
        ),
        ("version: 2\n", "Upgrade wb"),
        ("seed: 1\nseed: 2\n", "wb.yaml:2: .*duplicate key"),
        ("train:\n\tlr: 1\n", "wb.yaml:2: not valid YAML"),
        ("seed:\xa01\ndtype: bf16\n", "wb.yaml:2: not valid YAML.*no-break spaces"),
        ("objective:\n", "wb.yaml:1: objective: null should be"),
        ("\n", "is empty"),
        ("- a\n", "not a mapping"),
        ("model: !!python/object/apply:os.getcwd []\n", "wb.yaml:1: model"),
        ("seed: " + "[" * 5000, "past the limit"),
        ("a: &a [*a]\n", "wb.yaml"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12)),
            "past the limit",
        ),
        ("#" * (2 << 20), "1 MiB"),
    ],
    ids=lambda value: value[:24],
)
def test_an_error_is_named_with_its_line(file, text, expected):
    file.write_text(text)
    assert re.search(expected, refusal())


def test_the_command_line_wins_and_is_named_in_errors(file):
    assert load_project(["train.lr=3e-4", "dtype=fp16"], dtype="float32").settings.dtype == "fp32"
    assert load_project(["train.lr=3e-4"]).settings.train.lr == 3e-4
    assert refusal("train.lr=fast").startswith("--set: train.lr")
    assert "KEY=VALUE" in refusal("train.lr")


def test_paths_on_the_command_line_start_from_the_current_folder(file, monkeypatch):
    (file.parent / "sub").mkdir()
    (file.parent / "sub/a #1.jsonl").touch()
    monkeypatch.chdir(file.parent / "sub")
    assert load_project(data="a #1.jsonl").settings.data.train == "sub/a #1.jsonl"
    assert load_project(["data.eval=*.jsonl"]).settings.data.eval == "sub/*.jsonl"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_set_changes_nothing_else(file, newline):
    file.write_bytes(CLEAN.replace("\n", newline).encode())
    change(file, "seed", "4")
    change(file, "train.steps", "7")
    expected = CLEAN.replace("seed: 3", "seed: 4").replace("gentle\n", "gentle\n  steps: 7\n")
    assert file.read_bytes() == expected.replace("\n", newline).encode()


@pytest.mark.parametrize(
    ("key", "text"), [("train.lrr", "1"), ("train.lr", "-1"), ("seed.x", "1"), ("train", "[")]
)
def test_set_checks_before_it_writes(file, key, text):
    with pytest.raises(WorkbenchError):
        change(file, key, text)
    assert file.read_text() == CLEAN


def test_set_mends_two_errors_one_at_a_time(file):
    file.write_text("dtype: x\nseed: y\n")
    assert "seed" in str(change(file, "dtype", "fp32"))
    assert change(file, "seed", "1") is None


def test_set_refuses_a_wrong_value_behind_many_other_errors(file):
    text = "train:\n" + "".join(f"  unknown{index}: 1\n" for index in range(12))
    file.write_text(text)
    with pytest.raises(WorkbenchError):
        change(file, "launch.nproc", "many")
    assert file.read_text() == text


def test_set_is_not_misled_by_an_error_that_mentions_its_key(file):
    file.write_text("dtype: seed\n")
    assert change(file, "seed", "1").place.key == "dtype"
    assert file.read_text() == "dtype: seed\nseed: 1\n"


def test_set_mends_a_stage_although_a_later_one_is_wrong(file):
    file.write_text("stages:\n  a: {seed: x}\n  b: {dtype: y}\n")
    assert change(file, "stages.a.seed", "1").place.key == "dtype"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("seed: x", "'x' should be a valid integer"),
        ("seed: []", "[] should be a valid integer"),
        ("seed: 1.5", "1.5 should be a valid integer, got a number with a fractional part"),
        ("seed: 4294967296", "4294967296 should be less than 4294967296"),
        ("model: ''", "'' should have at least 1 character"),
        ("model: true", "True should be a valid string"),
        ("train: 1", "1 should be a valid dictionary"),
        ("train: {lr: -1}", "-1 should be greater than or equal to 0"),
        ("train: {lr: .inf}", "inf should be a finite number"),
        ("train: {lr: x}", "'x' should be a valid number"),
        ("train: {packing: x}", "'x' should be a valid boolean"),
        ("train: {eval_every: x}", "'x' should be a valid integer or be 'auto'"),
        ("lora: {alpha: 0}", "0 should be greater than 0"),
        ("data: {slice: 1}", "1 should be a valid list"),
        ("data: {train: []}", "[] should be a valid string or have at least 1 item"),
        ("data: {encoding: '{x}'}", "'{x}' should be a text encoding, such as utf-8, cp1252, utf-16 or gbk"),
        ("deepspeed: {zero_stage: 4}", "4 should be less than or equal to 3"),
        ("deepspeed: {offload: x}", "'x' should be 'none', 'optimizer' or 'all'"),
    ],
)
def test_each_kind_of_validation_error_states_its_rule(line, message):
    with pytest.raises(WorkbenchError) as caught:
        build(Path("/"), Document(line, "wb.yaml"))
    assert caught.value.message == message


@pytest.mark.parametrize(
    "text",
    [
        "a: [" + "1," * 400_000 + "]\n",
        "a: {" + "b," * 400_000 + "}\n",
        "a:\n" + "-\n" * 400_000,
        "".join(f"k{index}:\n" for index in range(MAX_VALUES + 1)),
    ],
    ids=["flow list", "flow mapping", "block list", "block mapping"],
)
def test_too_many_values_are_refused_without_the_slow_parser(file, monkeypatch, text):
    monkeypatch.setattr(YAML, "parse", lambda *_: pytest.fail("ruamel takes seconds to reach the limit"))
    file.write_text(text)
    assert "past the limit of 32 levels or 100,000 values" in refusal()


def test_only_values_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr("workbench.config.document.MAX_VALUES", 5)
    text = "a: 1\nb: '1, 2, 3, 4'  # 5, 6\nc: [::1]\n"  # libyaml rejects the last line
    assert Document(text, "wb.yaml").values == {"a": 1, "b": "1, 2, 3, 4", "c": ["::1"]}
    with pytest.raises(WorkbenchError, match="past the limit"):
        Document(text + "e: 1\n", "wb.yaml")


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1))
def test_any_name_survives_being_set(name):
    text = Document(CLEAN, "wb.yaml").with_value(("data", "train"), name)
    assert Document(text, "wb.yaml").values["data"]["train"] == name


def test_setting_a_key_does_not_replace_a_file_that_is_not_a_mapping(file):
    file.write_text("- model: tiny\n")
    with pytest.raises(WorkbenchError, match="not a mapping"):
        set_value(file.parent, Override.parse("seed", "1", "config set"), lambda project: None)
    assert file.read_text() == "- model: tiny\n"


def test_a_new_mapping_goes_above_the_lines_that_end_its_section():
    document = Document("data:\n  train: a  # mine\n\n# next\nseed: 1\n", "wb.yaml")
    expected = "data:\n  train: a  # mine\n  columns:\n    prompt: q\n\n# next\nseed: 1\n"
    assert document.with_value(("data", "columns"), {"prompt": "q"}) == expected


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_of_only_comments_keeps_them(newline):
    document = Document("# model: tiny\n  # later".replace("\n", newline), "wb.yaml")
    assert document.with_value(("seed",), 1) == "# model: tiny\n  # later\nseed: 1\n".replace("\n", newline)


@pytest.mark.parametrize(("items", "fix"), [("[]", "set the whole list"), ("[a, b]", "from 0 to 1.")])
def test_a_missing_item_of_a_list_says_what_there_is(items, fix):
    with pytest.raises(WorkbenchError, match="no item") as raised:
        Document(f"data:\n  train: {items}\n", "wb.yaml").with_value(("data", "train", "2"), "c")
    assert fix in raised.value.fix


@given(st.sampled_from([*known_keys()]), st.text("ab1.-[]{}:, &*!", max_size=6))
def test_no_value_ends_in_a_traceback(key, text):
    try:
        project = build(Path("/"), Document("", "wb.yaml"), [Override.parse(key, text, "--set")])
    except WorkbenchError as error:
        assert error.message
    else:
        shown = Document(dump(project.settings.model_dump()), "wb.yaml")
        assert build(Path("/"), shown).settings == project.settings


def test_the_reference_is_what_the_schema_generates():
    docs = Path(__file__).parents[2] / "docs"
    page = (docs / "settings.md").read_text()
    assert runpy.run_path(str(docs / "reference.py"))["regenerated"](page) == page
