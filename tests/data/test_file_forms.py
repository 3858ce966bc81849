"""The same rows, in the forms that other programs save them in."""

import bz2
import json
import lzma
from dataclasses import replace

import pyarrow
import pytest

from tests.data.projects import (
    findings_of,
    numbered,
    prepared,
    project_of,
    read,
    refusal,
    turn_contents,
    warnings_in,
    write_rows,
)
from workbench.data import json_file
from workbench.data.prepare import prepare
from workbench.models.locate import locate_model

ROWS = [["a/b", "1"], ['say "é" | no', "x\ny"]]
RECORDS = [{"prompt": prompt, "completion": completion} for prompt, completion in ROWS]


@pytest.fixture
def frame():
    return pytest.importorskip("pandas").DataFrame(RECORDS)


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


@pytest.mark.parametrize(
    ("suffix", "compress"), [("zst", zstd), ("bz2", bz2.compress), ("xz", lzma.compress)]
)
def test_compressed_files_whole_joined_and_cut_short(tmp_path, suffix, compress):
    first, second = (compress(f"{json.dumps(record)}\n".encode()) for record in RECORDS)
    name = f"a.jsonl.{suffix}"
    assert turn_contents(tmp_path, name, first + second) == ROWS
    assert "not a whole" in refusal(read, tmp_path, name, first + second[:-5])
    assert f"take .{suffix} off its name" in refusal(read, tmp_path, name, json.dumps(RECORDS))


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
@pytest.mark.parametrize("index", [[7, 3], ["x", "y"]])
@pytest.mark.parametrize("indent", [0, 2])
def test_each_way_that_pandas_writes_json(tmp_path, frame, orient, index, indent):
    frame.index = index
    assert turn_contents(tmp_path, "a.json", frame.to_json(orient=orient, indent=indent)) == ROWS


def test_a_list_for_each_column_and_the_limit_on_a_table(tmp_path, frame, monkeypatch):
    assert turn_contents(tmp_path, "a.json", json.dumps(frame.to_dict("list"))) == ROWS
    monkeypatch.setattr(json_file, "MAX_TABLE_CHARACTERS", 20)
    assert 'orient="records"' in refusal(read, tmp_path, "a.json", frame.to_json())


def test_one_row_of_turns_is_no_table(tmp_path):
    user, assistant = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
    for row in (
        {"messages": [user, assistant], "tags": ["x", "y"]},
        {"prompt": [user], "output": [assistant]},
    ):
        assert turn_contents(tmp_path, "a.json", json.dumps(row)) == [["q", "a"]]


def test_bars_separate_cells_only_where_nothing_else_does(tmp_path, frame):
    assert turn_contents(tmp_path, "a.csv", frame.to_csv(sep="|")) == ROWS
    assert "columns are src, tgt" in refusal(read, tmp_path, "a.csv", "src|tgt\na, b|c\nd|e\n")
    assert turn_contents(tmp_path, "a.csv", "prompt,answer\na|b|c,d|e\n") == [["a|b|c", "d|e"]]
    for content, columns in (("text\na|b\nc|d\n", {}), ("a|b\nc|d\n", {"text": 1})):
        rows, _ = read(tmp_path, "a.csv", content, columns=columns)
        assert [row.content.text for row in rows] == ["a|b", "c|d"]
    markdown = "| prompt | answer |\n|---|:--|\n| a | b |\n"
    assert "a.csv:1: a Markdown table" in refusal(read, tmp_path, "a.csv", markdown)


@pytest.mark.parametrize("above", ["", "Here it is, as you asked:\n\n"])
@pytest.mark.parametrize(
    ("table", "columns", "expected"),
    [
        ('prompt\na\n"b\n```\nc"\n', {}, [["a"], ["b\n```\nc"]]),
        ("Frage\na\n", {"prompt": "Frage"}, [["a"]]),
        ("a\nb\n", {"prompt": 1}, [["a"], ["b"]]),
        ("prompt,answer\na,b\n", {}, [["a"]]),
    ],
)
def test_a_table_inside_a_markdown_fence(tmp_path, above, table, columns, expected):
    settings = {"objective": "grpo", "columns": columns}
    content = f"{above}```csv\n{table}```\n"
    assert turn_contents(tmp_path, "a.csv", content, **settings) == expected
    assert not warnings_in(tmp_path, "a.csv", **settings)
    assert turn_contents(tmp_path, "a.csv", content + "Enjoy!\n", **settings) == expected
    assert "the text after the fence" in warnings_in(tmp_path, "a.csv", **settings)


@pytest.mark.parametrize("name", ["d", "d/**/*.jsonl", "d/*/*.jsonl", "**/v2/**"])
def test_links_lead_to_each_file_once(tmp_path, name):
    write_rows(tmp_path / "d/v2/a.jsonl", numbered(2))
    write_rows(tmp_path / "beside.jsonl", numbered(1, "beside"))
    links = {"latest": "v2", "v2/self": ".", "v2/again": ".", "v2/up": "../..", "v2/0.jsonl": "a.jsonl"}
    for link, target in links.items():
        (tmp_path / "d" / link).symlink_to(target)
    assert [(row.file, row.line) for row in read(tmp_path, name)[0]] == [
        ("d/v2/a.jsonl", 1),
        ("d/v2/a.jsonl", 2),
    ]


def test_a_link_to_a_folder_elsewhere_is_followed(tmp_path):
    write_rows(tmp_path / "elsewhere/a.jsonl", numbered(1))
    (tmp_path / "d").mkdir()
    (tmp_path / "d/more").symlink_to("../elsewhere")
    assert turn_contents(tmp_path, "d") == [["q0", "a0"]]


def test_a_folder_is_read_without_the_compressed_copies_beside_its_files(tmp_path):
    write_rows(tmp_path / "d/a.jsonl", numbered(1))
    (tmp_path / "d/a.jsonl.zst").write_bytes(zstd((tmp_path / "d/a.jsonl").read_bytes()))
    assert "files not read: d/a.jsonl.zst" in findings_of(prepared(tmp_path, train="d"))
    (tmp_path / "d/a.jsonl").unlink()
    assert turn_contents(tmp_path, "d") == [["q0", "a0"]]


def test_a_run_that_began_on_doubled_rows_and_a_fence_keeps_them(tmp_path):
    (tmp_path / "d/v2").mkdir(parents=True)
    (tmp_path / "d/v2/a.csv").write_text("```\nprompt\na\n```\n")
    (tmp_path / "d/latest").symlink_to("v2")
    for corrects_rows, examples in ((True, 1), (False, 4)):
        project = replace(project_of(tmp_path, train="d", objective="grpo"), corrects_rows=corrects_rows)
        dataset = prepare(project, locate_model(project))
        assert (len(dataset.train), dataset.manifest["corrects_rows"]) == (examples, corrects_rows)
