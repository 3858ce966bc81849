import csv
import json
import math
import os
import shutil
import subprocess
import time
from dataclasses import replace
from unittest.mock import Mock

import pytest

from tests.cli import call
from tests.folders import add_steps, live_run
from tests.projects import create, project_at, write_project
from workbench.errors import WorkbenchError
from workbench.launch.cluster import Cluster
from workbench.launch.pipeline.state import Pipeline
from workbench.runs import lines, requests
from workbench.runs.create import check_name
from workbench.runs.layout import Run, find_run
from workbench.runs.lines import last_lines
from workbench.runs.liveness import Heartbeat
from workbench.runs.outcome import Outcome
from workbench.runs.reader import RunReader


def test_a_half_written_line_is_read_once_it_is_complete(tmp_path):
    attempt = live_run(tmp_path)
    reader = RunReader(attempt.run)
    assert reader.status == "starting"
    add_steps(attempt, [3.0, 2.0])
    content = attempt.records.read_bytes()
    attempt.records.write_bytes(content[:-9])
    reader.poll()
    assert (reader.status, reader.step) == ("running", 1)
    attempt.records.write_bytes(content)
    reader.poll()
    assert [entry["loss"] for entry in reader.metrics] == [3.0, 2.0]
    assert reader.seconds_left == 98 * 0.75


@pytest.mark.parametrize(
    ("content", "expected"),
    [(b"", []), (b"a", []), (b"a\n", [b"a"]), (b"a\nb\nc\nd", [b"b", b"c"]), (b"\nb\n", [b"", b"b"])],
)
def test_last_lines(tmp_path, content, expected):
    (tmp_path / "log").write_bytes(content)
    assert last_lines(tmp_path / "log", 2) == expected


@pytest.mark.parametrize(
    ("host", "age", "status"), [("elsewhere", 1, "running"), ("elsewhere", 999, "lost"), (None, 1, "lost")]
)
def test_liveness_is_by_process_here_and_by_heartbeat_elsewhere(tmp_path, host, age, status):
    attempt = live_run(tmp_path)
    add_steps(attempt, [1.0])
    reused_pid = [os.getpid(), -99.0]
    beat = replace(
        Heartbeat.now(attempt), time=time.time() - age, supervisor=reused_pid, workers=[reused_pid]
    )
    replace(beat, host=host or beat.host).write(attempt, 0)
    reader = RunReader(attempt.run)
    assert (reader.status, reader.pids) == (status, [])


def test_a_copy_of_a_live_run_is_not_live_and_claims_no_process(tmp_path):
    attempt = live_run(tmp_path)
    Heartbeat.now(attempt, [os.getpid()]).write(attempt, 0)
    copy = RunReader(Run(shutil.copytree(attempt.run.path, tmp_path / "copy")))
    assert (copy.status, copy.pids, RunReader(attempt.run).pids) == ("lost", [], [os.getpid()])


def test_a_deleted_folder_is_a_lost_run(tmp_path):
    reader = RunReader(live_run(tmp_path).run)
    shutil.rmtree(reader.run.path)
    reader.poll()
    assert reader.status == "lost"


def test_names_are_claimed_once_and_found_again(tmp_path):
    assert [live_run(tmp_path, None).run.name for _ in range(2)] == ["sft-1", "sft-2"]
    assert find_run("latest", tmp_path / "runs").name == "sft-2"
    assert find_run(str(tmp_path / "runs/sft-1"), tmp_path / "nowhere").name == "sft-1"
    with pytest.raises(WorkbenchError, match="exists"):
        live_run(tmp_path, "sft-1")
    for name in ("../x", "", ".hidden", "latest", "a b", "-a", "x" * 300):
        with pytest.raises(WorkbenchError, match="cannot name"):
            check_name(tmp_path, name)


def test_nan_is_kept_on_disk_and_is_null_in_json(tmp_path, monkeypatch, capsys):
    add_steps(live_run(tmp_path), [1.5, math.nan])
    _, out, _ = call(monkeypatch, capsys, tmp_path, "runs", "show", "a", "--json")
    assert [entry["loss"] for entry in json.loads(out, parse_constant=pytest.fail)["metrics"]] == [1.5, None]
    _, out, _ = call(monkeypatch, capsys, tmp_path, "runs", "show", "a", "--csv")
    assert [row["loss"] for row in csv.DictReader(out.splitlines())] == ["1.5", "nan"]


def test_an_unreadable_run_hides_no_other(tmp_path, monkeypatch, capsys):
    live_run(tmp_path, "newer").run.marker.write_text('{"format": 99, "created": 0}')
    live_run(tmp_path, "damaged").job.write_text("{")
    live_run(tmp_path, "good")
    code, out, err = call(monkeypatch, capsys, tmp_path, "runs", "list", "--json")
    assert (code, [run["name"] for run in json.loads(out)]) == (0, ["good"])
    assert "Upgrade wb" in err
    assert "job.json: damaged" in err


def test_a_list_of_only_unreadable_runs_does_not_say_that_there_are_none(tmp_path, monkeypatch, capsys):
    live_run(write_project(tmp_path), "broken").job.write_text("")
    code, _, err = call(monkeypatch, capsys, tmp_path, "runs", "list")
    assert code == 0 and "No run here can be read: broken" in err and "No runs" not in err


@pytest.fixture(params=["empty", "truncated", "zeros"])
def cut_power(request):
    def damage(path):
        content = path.read_bytes()
        left = {"empty": b"", "truncated": content[: len(content) // 2], "zeros": bytes(len(content))}
        path.write_bytes(left[request.param])

    return damage


@pytest.mark.parametrize("damaged", ["heartbeat", "outcome", "all"])
def test_after_a_power_cut_a_run_is_listed_as_lost_and_resumes(
    tmp_path, monkeypatch, capsys, cut_power, damaged
):
    attempt = create(project_at(write_project(tmp_path)), "a")
    if damaged != "heartbeat":
        Outcome("stopped").write(attempt.outcome)
    requests.send(attempt, "save")
    everything = [attempt.heartbeat(0), attempt.outcome, attempt.run.marker, *attempt.inbox.iterdir()]
    for path in {"heartbeat": everything[:1], "outcome": everything[1:2], "all": everything}[damaged]:
        cut_power(path)
    _, out, _ = call(monkeypatch, capsys, tmp_path, "runs", "list", "--json")
    (run,) = json.loads(out)
    assert run["status"] == "lost"
    assert run["error"].endswith("as after a power cut. `wb train --resume a` continues it.")
    monkeypatch.setattr(subprocess, "Popen", Mock(side_effect=KeyboardInterrupt))  # no worker is to start
    call(monkeypatch, capsys, tmp_path, "train", "--resume", "a", "--detach")
    assert [resumed.number for resumed in attempt.run.attempts()] == [1, 2]


def test_an_outcome_counts_whatever_became_of_the_heartbeat(tmp_path, cut_power):
    attempt = live_run(tmp_path)
    Outcome("finished").write(attempt.outcome)
    cut_power(attempt.heartbeat(0))
    assert RunReader(attempt.run).outcome == Outcome("finished")
    attempt.heartbeat(0).unlink()
    assert RunReader(attempt.run).outcome == Outcome("finished")


def test_a_run_with_a_damaged_marker_keeps_its_place_in_the_list(tmp_path, cut_power):
    older, newer = live_run(tmp_path, "b"), live_run(tmp_path, "a")
    older.run.marker.write_text('{"format": 1, "created": 1000}')
    os.utime(newer.job, (2000, 2000))
    cut_power(newer.run.marker)
    assert (find_run("latest", tmp_path / "runs").name, RunReader(newer.run).created) == ("a", 2000)


def test_statistics_whose_tensor_names_are_damaged_are_left_out(tmp_path):
    attempt = live_run(tmp_path)
    attempt.parameters.write_bytes(bytes(40) + b"\n")
    lines.append(attempt.parameters, {"step": 1, "mean": [0.0]})
    assert RunReader(attempt.run).parameters() == (0, [])


@pytest.mark.parametrize("damaged", ["heartbeat", "outcome"])
def test_after_a_power_cut_a_pipeline_is_lost_and_can_be_launched_again(tmp_path, cut_power, damaged):
    pipeline = Pipeline(tmp_path, "p")
    pipeline.claim(Cluster())
    if damaged == "outcome":
        Outcome("stopped").write(pipeline.folder.outcome)
    cut_power(pipeline.folder.outcome if damaged == "outcome" else pipeline.folder.heartbeat(0))
    assert pipeline.outcome().status == "lost"
    pipeline.claim(Cluster())
    assert pipeline.outcome() is None


def test_a_pipeline_whose_record_a_power_cut_has_damaged_is_launched_anew(tmp_path, cut_power):
    pipeline = Pipeline(tmp_path, "p")
    pipeline.claim(Cluster())
    Outcome("stopped").write(pipeline.folder.outcome)
    cut_power(pipeline.folder.job)
    assert Pipeline.read(tmp_path, "p") is None
    pipeline.claim(Cluster())
    assert Pipeline.read(tmp_path, "p").outcome() is None
