"""`wb runs list`: sizes, best scores and the settings that differ."""

import random
import re
from dataclasses import replace

import pytest
from rich.cells import cell_len

from tests.folders import add_steps, live_run, resumed
from tests.runs.ended import bytes_under, ended_run, fork_of
from workbench.runs import lines
from workbench.runs.differences import setting_differences
from workbench.runs.job import Job
from workbench.runs.layout import list_runs
from workbench.runs.outline import RunOutline
from workbench.runs.reader import RunReader
from workbench.views.run_table import listing
from workbench.views.text import size_text


def listed(root, width=80):
    return listing([RunOutline(run) for run in list_runs(root / "runs")], width).plain


def test_a_row_has_the_best_score_and_the_size_and_the_total_counts_shared_files_once(tmp_path):
    run = ended_run(tmp_path, losses=(1.65, 1.59, 1.97))
    fork = fork_of(run, "b", 3)
    (tmp_path / "large").write_bytes(bytes(1 << 20))
    (fork.path / "link").symlink_to(tmp_path / "large")
    (run.path / "again").hardlink_to(run.model / "model.safetensors")
    heading, first, second, _, total = listed(tmp_path).splitlines()
    assert re.split(r"\s\s+", heading)[:7] == [
        "name",
        "status",
        "step",
        "loss",
        "eval loss",
        "best loss",
        "size",
    ]
    size = size_text(bytes_under(run.path))
    assert re.split(r"\s\s+", first)[:7] == ["a", "finished", "3/3", "1.97", "1.97", "1.59 @2", size]
    assert size_text(bytes_under(fork.path)) in second
    assert total.startswith(f"2 runs, {size_text(bytes_under(tmp_path / 'runs'))} on disk")


def test_runs_that_are_judged_by_different_metrics_name_them(tmp_path):
    ended_run(tmp_path, losses=(2.0,))
    attempt = live_run(tmp_path, "b", changes={"eval.metrics": ["exact"], "eval.best_by": "exact"})
    add_steps(attempt, [1.0, 1.0], eval_loss=[2.0, 1.0], eval_exact=[0.75, 0.5])
    table = listed(tmp_path)
    assert "loss 2 @1" in table and "exact 0.75 @1" in table and "eval.metrics=[exact]" in table


def jobs_with(root, *changes):
    return [Job.read(live_run(root, None, changes=each)) for each in changes]


def test_a_value_that_most_runs_have_is_given_once(tmp_path):
    rates = [{"train.lr": 1e-4, "seed": 5}, {"train.lr": 2e-4}, {"train.lr": 3e-4}]
    differences = setting_differences(jobs_with(tmp_path, *rates))
    assert differences.own == rates
    assert list(differences.usual) == ["seed"]
    table = listed(tmp_path)
    assert "seed=5 train.lr=0.0001" in table
    assert table.endswith(f"Unless shown above:\n  seed={differences.usual['seed']}")


def test_settings_that_have_no_effect_or_are_newer_than_a_run_make_no_difference(tmp_path):
    new, old, with_unused = jobs_with(tmp_path, {}, {"dtype": "fp16"}, {"dpo.beta": 0.5})
    del old.settings["eval"]
    assert setting_differences([new, old, with_unused]).own == [{}, {}, {}]
    new.settings["eval"]["patience"] = 3
    new.settings["deepspeed"]["overrides"] = {"a": {"b": 1}}
    assert setting_differences([new, old]).own == [
        {"eval.patience": 3, "deepspeed.overrides.a.b": 1},
        {"eval.patience": 0, "deepspeed.overrides.a.b": None},
    ]
    external = replace(new, settings={"objective": "external", "learning_rate": 0.1})
    assert setting_differences([new, external]).own == [{"objective": "sft"}, {"objective": "external"}]


@pytest.mark.parametrize("width", [80, 100, 200])
def test_no_line_is_too_wide_and_no_name_is_cut(tmp_path, width):
    names = ["a", "実験-" * 5, "sft-with-a-long-name-that-says-all-about-its-learning-rate"]
    for index, name in enumerate(names):
        changes = {"data.system": f"[red]\x1b[2J\n{'long ' * 30}{index}", "train.lr": 10.0**-index}
        attempt = live_run(tmp_path, name, steps=120_000, changes=changes)
        add_steps(attempt, [1.23456e-5], first=119_999, eval_loss=[12.345])
    table = listed(tmp_path, width)
    assert max(map(cell_len, table.splitlines())) <= width
    assert all(name in table for name in names)
    assert all(f"long {index}" in table for index in range(3))
    assert "[red]\\x1b[2J↵" in table and table.count("12.35 @119999") == 3


@pytest.mark.parametrize("seed", range(10))
def test_an_outline_says_what_the_whole_history_says(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(lines, "BATCH_BYTES", 2000)
    rng = random.Random(seed)
    attempt, saved = live_run(tmp_path), 0
    for _ in range(rng.randrange(1, 4)):
        for step in range(saved + 1, saved + rng.choice([1, 60])):
            add_steps(attempt, [rng.choice([rng.random()] * 9 + [float("nan")])], first=step)
            if rng.random() < 0.1:
                lines.append(attempt.records, {"kind": "eval", "step": step, "eval_loss": rng.random()})
            if rng.random() < 0.1:
                lines.append(attempt.records, {"kind": "checkpoint", "step": step})
                saved = step
        whole, outline = RunReader(attempt.run), RunOutline(attempt.run)
        assert outline.summary() == whole.summary()
        assert all(str(outline.last(name)) == str(whole.last(name)) for name in ("loss", "eval_loss"))
        assert len(outline.metrics) < max(len(whole.metrics), 10)
        attempt = resumed(attempt, saved)
