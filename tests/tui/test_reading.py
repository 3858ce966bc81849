"""The readers under the dashboard."""

import math
import random
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cli import call
from tests.folders import add_steps, live_run, resumed, statistics
from workbench.commands import watch
from workbench.commands.common import output
from workbench.runs import lines, step_files, tensor_history
from workbench.runs.curves import Curves
from workbench.runs.reader import RunReader
from workbench.tui.dashboard import Dashboard


@settings(max_examples=25)
@given(st.lists(st.lists(st.integers(0, 3), max_size=8), min_size=1, max_size=3), st.randoms())
def test_searching_by_step_finds_what_reading_it_all_would(attempts, rng):
    with tempfile.TemporaryDirectory() as root:
        attempt, start, kept = live_run(Path(root)), 0, []
        for number, counts in enumerate(attempts):
            if number:
                start = rng.randint(0, 6)
                attempt, kept = resumed(attempt, start), [each for each in kept if each["step"] <= start]
            with attempt.samples.open("a") as file:
                for step, count in enumerate(counts, start + 1):
                    records = [{"step": step, "text": "x" * rng.randrange(99)} for _ in range(count)]
                    lines.append(attempt.samples, *records)
                    print(rng.choice(["", "damaged", "{}"]), file=file, flush=True)
                    kept += records
                file.write('{"step": 1, "half')
        reader = RunReader(attempt.run)
        for step in range(16):
            assert [*step_files.since(reader, "samples", step)] == [
                each for each in kept if each["step"] >= step
            ]
            assert [*step_files.until(reader, "samples", step)][::-1] == [
                each for each in kept if each["step"] <= step
            ]


def test_a_resume_undoes_later_requests_and_its_wait_is_not_training_time(tmp_path):
    attempt = live_run(tmp_path)
    run = Curves(RunReader(attempt.run))
    for step in (1, 2, 3):
        add_steps(attempt, [9.0 - step], step)
        assert run.poll()
        assert len(run.values("eval_loss")) == step - 1
        lines.append(attempt.records, {"kind": "eval", "step": step, "eval_loss": step})
        lines.append(attempt.records, {"kind": "request", "step": step, "action": "eval", "id": str(step)})
        assert run.poll()
    add_steps(resumed(attempt, 2), [1.0, math.nan], 3, time=[1000, 1002])
    assert run.poll()
    assert run.values("loss").tolist() == pytest.approx([8, 7, 1, math.nan], nan_ok=True)
    assert (run.values("eval_loss").tolist(), run.reader.skipped) == ([1, 2], 1)
    assert [request["id"] for request in run.reader.requests] == ["1", "2"]
    assert run.axis("time").tolist() == [0.5, 1.5, 2, 4]
    assert run.axis("tokens").tolist() == [100, 200, 300, 400]


def test_a_run_that_takes_a_deleted_ones_name_is_not_joined_to_it(tmp_path):
    add_steps(attempt := live_run(tmp_path), [9.0])
    run = Curves(RunReader(attempt.run))
    shutil.rmtree(attempt.run.path)
    run.poll()
    add_steps(live_run(tmp_path), [3.0, 2.0, 1.0])
    run.poll()
    assert (run.reader.status, run.values("loss").tolist()) == ("running", [3, 2, 1])


def test_where_steps_are_missing_their_tokens_still_count(tmp_path):
    attempt = live_run(tmp_path)
    lines.append(attempt.records, *({"kind": "step", "step": step, "tokens": 7} for step in (10, 20, 25)))
    assert Curves(RunReader(attempt.run)).axis("tokens").tolist() == [70, 140, 175]


@pytest.mark.parametrize("count", [1, 40, 250, 3000])
def test_parameter_history_is_complete_when_short_and_sampled_when_long(tmp_path, count):
    attempt, rng = live_run(tmp_path), random.Random(0)
    records = [statistics(step, 2, rng) for step in range(1, count + 1)]
    lines.append(
        attempt.parameters, {"name": ["a", "b"], "shape": [[1], [1]], "dtype": ["float32"] * 2}, *records
    )
    tensors = tensor_history.TensorHistory(RunReader(attempt.run)).read()
    assert (tensors.steps[0], tensors.steps[-1]) == (1, count)
    assert tensors["std"].tolist() == [records[step - 1]["std"] for step in tensors.steps]
    assert len(tensors.steps) == count if count < 3000 else 100 < len(tensors.steps) < 270
    assert np.diff(tensors.steps).max(initial=0) <= max(count // 100, 1)


def test_a_file_name_that_is_not_utf_8_is_read_back(tmp_path):
    lines.append(tmp_path / "rows", {"file": "\udcff.jsonl", "loss": -math.inf})
    assert lines.parse((tmp_path / "rows").read_bytes()) == {"file": "\udcff.jsonl", "loss": -math.inf}


def test_bare_wb_opens_the_list_only_in_a_project_and_a_terminal(tmp_path, monkeypatch, capsys):
    opened = []
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr(Dashboard, "run", lambda app: opened.append((app.runs, app.launcher.runs)))
    (tmp_path / "project/data").mkdir(parents=True)
    (tmp_path / "project/wb.yaml").write_text("model: tiny")
    assert "Usage" in "".join(call(monkeypatch, capsys, tmp_path / "project")[1:])
    for module in (output, watch):
        monkeypatch.setattr(module, "has_terminal", lambda: True)
    assert "Usage" in "".join(call(monkeypatch, capsys, tmp_path)[1:])
    assert call(monkeypatch, capsys, tmp_path, "watch")[0] == 2
    for arguments in ([], ["watch"]):
        assert call(monkeypatch, capsys, tmp_path / "project/data", *arguments)[0] == 0
    assert opened == [([], tmp_path / "project/runs")] * 2
