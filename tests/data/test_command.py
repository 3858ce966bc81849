import json
import subprocess
import sys

import pytest
from rich.console import Console
from typer.testing import CliRunner

from tests.cli import wb
from tests.data.projects import numbered, prepared, write_rows
from workbench.commands.data import app
from workbench.views import data as views
from workbench.views.data_preview import preview


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Runs `wb data` in this process, in a project of twenty rows."""
    write_rows(tmp_path / "rows.jsonl", numbered(20))
    (tmp_path / "wb.yaml").write_text("model: tiny\ndata:\n  train: rows.jsonl\n")
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return run


def test_preview_takes_rows_in_file_order_before_any_split(data):
    examples = data("preview", "--rows", "99", "--json", "--set", "data.eval_fraction=0.5")["examples"]
    assert [example["row"] for example in examples] == list(range(1, 21))
    assert examples[0]["input_ids"] == [258, *b"q0", 256, 259, *b"a0", 256]
    assert examples[0]["labels"] == [-100] * 5 + [*b"a0", 256]


def test_preview_marks_the_loss_and_the_cut_and_keeps_text_as_text(data, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "[red]\x1b[2J:smile:", "completion": "é long answer"}])
    shown = data("preview", "--set", "data.block_size=26")
    assert "<|user|>[red]\\x1b[2J:smile:<|end|><|assistant|>⟦é long⟧✂ cut here: 8 more tokens" in shown
    assert "\x1b" not in shown


def test_preview_of_a_pair(data, tmp_path):
    write_rows(tmp_path / "pairs.jsonl", [{"prompt": "q", "chosen": "y", "rejected": "n"}])
    (pair,) = data("preview", "--data", "pairs.jsonl", "--json")["examples"]
    assert [pair[side]["labels"][-2] for side in ("chosen", "rejected")] == [*b"yn"]
    assert "row 1 rejected" in data("preview", "--data", "pairs.jsonl")


def test_preview_colours_the_loss_and_keeps_sentencepiece_spaces(tmp_path, styles):
    dataset = prepared(tmp_path, [{"prompt": "q", "completion": "hi"}], model=styles["mistral"][0])
    text = list(preview(dataset.examples, dataset.tokenizer_file))[-1]
    assert text.plain == "<s>[INST] q[/INST]⟦ hi</s>⟧"
    colours = [text.get_style_at_offset(Console(), text.plain.index(letter)).color for letter in "qh"]
    assert colours[0] is None and colours[1].name == "green"


def test_stats(data):
    found = data("stats", "--json", "--set", "data.block_size=8")
    assert found == {
        "rows": 20, "examples": 20, "tokens": 160, "supervised_tokens": 50, "block_size": 8, "truncated": 10,
        "dropped": 0, "skipped": 0, "duplicates": 0, "overlap": 0, "train_examples": 19, "eval_examples": 1,
        "steps": 3, "near_duplicates": 0, "near_duplicate_rows": [], "held_out_not_compared": 0,
        "conflicts": 0, "conflicting_rows": [],
    }  # fmt: skip
    chart = [line.split()[:2] for line in data("stats", "--set", "data.block_size=8").splitlines()[-3:]]
    assert chart == [["8-8", "10"], ["--", "block"], ["9-10", "10"]]


def test_stats_names_rows_that_repeat_or_contradict_others(data, tmp_path):
    write_rows(tmp_path / "[e].jsonl", [{"prompt": "Q3?", "answer": "a3"}, {"prompt": "q4", "answer": "no"}])
    shown = data("stats", "--set", "data.eval=./[e].jsonl")
    assert "[e].jsonl:1 is 100% like rows.jsonl:4" in shown and "rows.jsonl:5, [e].jsonl:2" in shown
    found = data("stats", "--set", "data.eval=./[e].jsonl", "--json")
    assert (found["near_duplicates"], found["conflicts"]) == (1, 1)
    assert found["near_duplicate_rows"][0]["trained"] == {"file": "rows.jsonl", "line": 4}


def test_stats_of_a_mix_and_of_nothing(data, tmp_path):
    write_rows(tmp_path / "[b].jsonl", numbered(20, "b"))
    shown = data("stats", "--set", "data.train=[{path: rows.jsonl, weight: 18}, '[b].jsonl']")
    assert ["[b].jsonl", "19", "1", "5.3%", "0.11"] in [line.split() for line in shown.splitlines()]
    assert data("stats", "--json", "--set", "data.block_size=2")["dropped"] == 20
    assert "steps" in data("stats", "--set", "data.block_size=2")


def test_order_is_that_of_training(data, tmp_path):
    dataset = prepared(tmp_path, eval_fraction=0.05, run={"epochs": 2})
    order = [index for step in range(1, dataset.steps + 1) for index in dataset.batch(step)]
    assert data("order", "--json", "--set", "train.epochs=2", "--set", "launch.nproc=2") == {"order": order}
    assert " ".join(map(str, order[:8])) in data("order")
    assert views.summary(dataset).splitlines() == [
        "20 rows: 19 examples to train on, 1 to evaluate on; 0 truncated, 0 dropped",
        "180 tokens, 70 with a loss; block size 1024; 5 steps",
    ]


@pytest.mark.parametrize("command", [[], ["preview"], ["stats"], ["order"]])
def test_help_has_an_example(data, command):
    assert "Example: wb data" in data(*command, "--help")


def imports_of(folder, *arguments):
    command = [sys.executable, "-X", "importtime", "-m", "workbench", "data", *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return result.returncode, {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_a_cache_hit_and_a_bad_row_need_no_transformers(data, tmp_path):
    data("stats")
    (tmp_path / "bad.jsonl").write_text("{oops\n")
    for arguments, expected in ((["preview"], 0), (["stats", "--data", "bad.jsonl"], 2)):
        status, modules = imports_of(tmp_path, *arguments)
        assert status == expected and "numpy" in modules and not modules & {"torch", "transformers"}


def test_a_file_needs_no_project(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,2\n")
    result = wb("data", "stats", "--data", "a.csv", "--model", "tiny", "--json", cwd=tmp_path, expect=2)
    assert result.stdout == "" and "columns: {prompt: x, response: y}" in result.stderr


def test_a_terminal_that_takes_only_ascii(data, tmp_path):
    data("stats")
    assert "\\u27e6a0" in wb("data", "preview", cwd=tmp_path, env={"PYTHONIOENCODING": "ascii"}).stdout
