import sys
from dataclasses import replace

import pyarrow
import pytest
from pyarrow import parquet

from tests.data.projects import (
    assistant,
    findings_of,
    numbered,
    prepared,
    project_of,
    refusal,
    turn_contents,
    user,
    write_rows,
)
from workbench.data.prepare import prepare
from workbench.models.locate import locate_model


def test_a_folder_and_a_glob_are_read_in_order_of_name(tmp_path):
    write_rows(tmp_path / "d[1]/sub/b.jsonl", numbered(1, "b"))
    write_rows(tmp_path / "d[1]/.backup/b.jsonl", numbered(1, "hidden"))
    (tmp_path / "d[1]/a.csv").write_text("Question,Answer\na,x\n")
    (tmp_path / "d[1]/README.md").write_text("About the data")
    (tmp_path / "d[1]/sheet.xlsx").write_text("")
    dataset = prepared(tmp_path, train="d[1]")
    assert [(example.file, example.line) for example in dataset.train] == [
        ("d[1]/a.csv", 2),
        ("d[1]/sub/b.jsonl", 1),
    ]
    assert "files not read: d[1]/README.md, d[1]/sheet.xlsx" in findings_of(dataset)
    assert turn_contents(tmp_path, "d*/**/*.jsonl") == [["b0", "a0"]]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("data/trian.jsonl", "Did you mean data/train.jsonl?"),
        ("data/train", "there is no file data/train"),
        ("missing/train.jsonl", "there is no file"),
        ("data/*.csv", "there is no file"),
        ("empty", "holds no data files"),
        ("sheet.xlsx", "not a readable Excel workbook"),
        ("sheet.ods", "Save another spreadsheet as .xlsx"),
        ("pointer.parquet", "not a readable Parquet file"),
    ],
)
def test_a_name_that_leads_to_no_data(tmp_path, name, message):
    write_rows(tmp_path / "data/train.jsonl", numbered(1))
    (tmp_path / "empty").mkdir()
    for other in ("sheet.xlsx", "sheet.ods", "pointer.parquet"):
        (tmp_path / other).write_text("version 1")
    assert message in refusal(turn_contents, tmp_path, name)


def test_parquet_gives_the_tokens_of_json_lines(tmp_path):
    calls = [{"type": "function", "function": {"name": "f", "arguments": {key: 1}}} for key in "xy"]
    rows = [{"messages": [user("q"), assistant("a") | {"tool_calls": [call]}]} for call in calls * 40]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=30)
    dataset = prepared(tmp_path, train="a.parquet")
    assert dataset.manifest["fingerprint"] == prepared(tmp_path, rows).manifest["fingerprint"]
    assert dataset.train[-1].line == 80


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    library = pytest.importorskip("datasets")
    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", tmp_path / "hub-cache")
    monkeypatch.setattr(library.config, "HF_HUB_OFFLINE", True)
    return library


def test_a_data_set_with_a_card_keeps_its_splits_apart(tmp_path, datasets):
    card = "---\nconfigs:\n- config_name: main\n  data_files:\n"
    for split, count in (("train", 3), ("test", 2)):
        write_rows(tmp_path / f"set/{split}.jsonl", numbered(count, split))
        card += f"  - split: {split}\n    path: {split}.jsonl\n"
    (tmp_path / "set/README.md").write_text(card + "---\n")
    dataset = prepared(tmp_path, train="set", eval="set")
    assert (len(dataset.train), len(dataset.eval["set"])) == (3, 2)
    assert turn_contents(tmp_path, "set:main@test") == [["test0", "a0"], ["test1", "a1"]]
    assert "@train, @test" in refusal(turn_contents, tmp_path, "set@dev")
    assert "nor a data set that loads" in refusal(turn_contents, tmp_path, "set:other")


def test_a_data_set_saved_to_disk(tmp_path, datasets):
    datasets.Dataset.from_list(numbered(2)).save_to_disk(tmp_path / "set")
    assert turn_contents(tmp_path, "set") == [["q0", "a0"], ["q1", "a1"]]


def test_a_hub_name_without_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert "pip install datasets" in refusal(turn_contents, tmp_path, "owner/name")


def test_a_run_that_began_with_long_float32_digits_keeps_them(tmp_path):
    table = pyarrow.table({"prompt": ["q"], "answer": pyarrow.array([0.1], "float32")})
    parquet.write_table(table, tmp_path / "a.parquet")
    for short_floats, digits in ((True, b"0.1"), (False, b"0.10000000149011612")):
        project = replace(project_of(tmp_path, train="a.parquet"), short_floats=short_floats)
        dataset = prepare(project, locate_model(project))
        labels = dataset.train[0].labels
        assert bytes(labels[labels >= 0][:-1].tolist()) == digits
        assert dataset.manifest["short_floats"] is short_floats


def test_a_parquet_files_numbers_keep_their_digits_and_no_column_hides_another(tmp_path):
    prompts, numbers = ["q", "r"], pyarrow.array([0.1, 7], "float32")
    parquet.write_table(pyarrow.table({"prompt": prompts, "answer": numbers}), tmp_path / "a.parquet")
    assert turn_contents(tmp_path, "a.parquet") == [["q", "0.1"], ["r", "7.0"]]
    twice = pyarrow.table([prompts, numbers, numbers], names=["prompt", "answer", "answer"])
    parquet.write_table(twice, tmp_path / "a.parquet")
    assert "two columns are named 'answer'" in refusal(turn_contents, tmp_path, "a.parquet")
