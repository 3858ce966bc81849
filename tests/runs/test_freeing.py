"""`wb runs prune` and `wb runs delete`, on folders written by hand."""

import itertools
import json
import os
import shutil
import sys
import time
from dataclasses import replace
from io import StringIO
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

from tests.cli import call
from tests.folders import live_run, resumed
from tests.projects import write_project
from tests.runs.ended import bytes_under, ended_run, fork_of, is_killed_at, make_adapter, weights_at
from workbench.launch.cluster import Cluster
from workbench.launch.pipeline.state import Pipeline
from workbench.launch.pruning import plan_pruning, prune_run
from workbench.launch.queued import Submission
from workbench.runs.checkpoints import damage
from workbench.runs.layout import Run, list_runs
from workbench.runs.liveness import Heartbeat
from workbench.runs.outcome import Outcome, resume_advice
from workbench.runs.reader import RunReader
from workbench.runs.removal import delete_runs, was_pruned
from workbench.runs.sweeps import TrialRecord
from workbench.tensors.masters_file import MASTERS_FILE
from workbench.tensors.opening import open_checkpoint

BOTH = pytest.mark.parametrize("verb", ["prune", "delete"])


@pytest.fixture
def root(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))  # so that no real Slurm is asked
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    return write_project(tmp_path / "project")


@pytest.fixture
def runs(root, monkeypatch, capsys):
    """Call `wb runs`. Return its JSON if that was asked for, and else all that it printed."""

    def run(*arguments, expect=0):
        code, out, err = call(monkeypatch, capsys, root, "runs", *arguments)
        assert code == expect, out + err
        return json.loads(out) if "--json" in arguments else err + out

    return run


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_keeps(run, steps):
    assert list(run.kept_weights()) == steps
    for step in steps:
        stored = load_file(run.weights(step) / MASTERS_FILE)
        assert stored.keys() == weights_at(step).keys()  # the tied head takes no room
        assert all(torch.equal(stored[name], weight) for name, weight in weights_at(step).items())
        tensors = open_checkpoint(run.weights(step), "master").tensors
        assert tensors["head.weight"] is tensors["embed.weight"]


def flip_a_bit(run, step):
    file = run.checkpoint(step) / "mp_rank_00_model_states.pt"
    content = bytearray(file.read_bytes())
    content[len(content) // 3] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("status", "losses", "kept"),
    [
        ("finished", (3.0, 2.0, 1.0), []),
        ("finished", (3.0, 1.0, 2.0), [2]),
        ("stopped", (3.0, 2.0, 1.0), [3]),
        ("failed", (1.0, 2.0, float("nan")), [1, 3]),
    ],
)
def test_pruning_keeps_the_last_and_the_best_weights_and_frees_what_it_says(root, runs, status, losses, kept):
    run = ended_run(root, status=status, losses=losses)
    others = {
        path: content for path, content in files_of(run.path).items() if "checkpoints" not in path.parts
    }
    before = bytes_under(run.path) - len("step-3")  # the file `latest`
    result = runs("prune", "a", "--yes", "--json")
    assert result["freed_bytes"] == before - bytes_under(run.path) + (run.path / "pruned.json").stat().st_size
    assert result["runs"][0]["kept"] == ["model"] * run.model.exists() + [f"weights/step-{n}" for n in kept]
    assert_keeps(run, kept)
    assert (list(run.checkpoint_folder.iterdir()), was_pruned(run)) == ([], True)
    assert others.items() <= files_of(run.path).items()
    assert "nothing to prune" in runs("prune", "a")  # and so nothing to ask


@pytest.mark.parametrize(
    "harm", [lambda file: os.truncate(file, 200), lambda file: shutil.rmtree(file.parent)]
)
def test_a_final_model_that_is_damaged_or_deleted_does_not_stand_in_for_the_checkpoint(root, runs, harm):
    run = ended_run(root, losses=(2.0, 1.0))
    harm(run.model / "model.safetensors")
    runs("prune", "a", "--yes")
    assert_keeps(run, [2])


def test_a_damaged_checkpoint_gives_way_to_the_next_newest_and_the_next_best(root, runs):
    run = ended_run(root, status="lost", losses=(2.0, 1.0, 3.0, 4.0))
    for step in (2, 4):
        flip_a_bit(run, step)
    assert runs("prune", "a", "--yes").count("so its weights cannot be kept") == 2
    assert_keeps(run, [1, 3])


def test_a_run_with_no_sound_weights_is_not_pruned_and_nor_is_any_other(root, runs):
    ended_run(root, "good")
    flip_a_bit(ended_run(root, status="stopped", losses=(1.0,)), 1)
    before = files_of(root)
    assert "would leave no weights" in runs("prune", "good", "a", "--yes", expect=2)
    assert files_of(root) == before


def test_with_no_room_for_the_weights_the_run_still_resumes(root, runs, monkeypatch):
    run = ended_run(root, status="stopped")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    assert "not enough disk space" in runs("prune", "a", "--yes", expect=2)
    assert (list(run.checkpoints()), was_pruned(run)) == ([2, 3], False)


def test_what_a_fork_shares_is_freed_only_with_the_last_of_them(root, runs):
    run = ended_run(root)
    fork = fork_of(run, "b", 3)
    sibling = fork_of(run, "c", 3)
    before = bytes_under(root)
    result = runs("delete", "a", "--yes", "--json")
    assert [(each["level"], each["where"]) for each in result["findings"]] == [
        ("note", "run b"),
        ("note", "run c"),
    ]
    assert result["freed_bytes"] == before - bytes_under(root)
    assert damage(fork.checkpoint(3)) is None
    asked = runs("delete", "b", expect=2)
    assert "hard links" in asked and "run c" not in asked
    before = bytes_under(root)
    assert runs("delete", "b", sibling.path, "b", "--yes", "--json")["freed_bytes"] == before - bytes_under(
        root
    )
    assert list((root / "runs").iterdir()) == []


class Typed(StringIO):
    """A terminal on which the user answers, after `meanwhile` has happened."""

    def __init__(self, answer, meanwhile=lambda: None):
        super().__init__(answer)
        self.meanwhile = meanwhile

    def isatty(self):
        return True

    def readline(self):
        self.meanwhile()
        return super().readline()


@BOTH
def test_it_asks_first_and_refuses_with_no_terminal(root, runs, monkeypatch, verb):
    run = ended_run(root)
    before = files_of(root)
    assert "Add --yes" in runs(verb, "a", expect=2)
    assert "no run 'typo'" in runs(verb, "a", "typo", "--yes", expect=2)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    for answer in ("\n", "", "no\n", "yesterday\n"):
        monkeypatch.setattr(sys, "stdin", Typed(answer))
        assert "[y/N]" in runs(verb, "a", expect=1)
    assert files_of(root) == before
    monkeypatch.setattr(sys, "stdin", Typed("Y\n"))
    assert "which freed" in runs(verb, "latest")
    assert not run.checkpoints()


@BOTH
@pytest.mark.parametrize("has_ended", [False, True])
def test_a_run_that_is_resumed_while_the_question_stands_is_left_alone(
    root, runs, monkeypatch, verb, has_ended
):
    def resume():
        attempt = resumed(run.attempts()[0], 3)
        if has_ended:
            Outcome("stopped").write(attempt.outcome)

    run = ended_run(root, status="stopped")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(sys, "stdin", Typed("y\n", resume))
    runs(verb, "a", expect=2)
    assert list(run.checkpoints()) == [1, 2, 3]


@BOTH
@pytest.mark.parametrize("how", ["here", "elsewhere", "damaged job", "orphaned workers"])
def test_a_live_run_is_refused(root, runs, verb, how):
    run = ended_run(root, status=None)
    attempt = run.attempts()[0]
    if how == "elsewhere":
        replace(Heartbeat.now(attempt), host="node7", time=time.time() - 30).write(attempt, 0)
    elif how == "damaged job":
        attempt.job.write_text("{")
    elif how == "orphaned workers":
        replace(Heartbeat.now(attempt, [os.getpid()]), supervisor=[os.getpid(), -99.0]).write(attempt, 0)
    before = files_of(root)
    assert ("still alive" if how == "orphaned workers" else "it is running") in runs(
        verb, "a", "-y", expect=2
    )
    assert files_of(root) == before


def test_a_damaged_run_can_be_deleted_but_no_other_folder(root, runs):
    ended_run(root).attempts()[0].job.write_text("")
    runs("delete", "a", "--yes")
    ended_run(root, "newer").marker.write_text('{"format": 99, "created": 0}')
    assert "Upgrade wb" in runs("delete", "newer", "--yes", expect=2)
    (root / "run.json").write_text('{"command": "make"}')
    for reference in (".", "", "runs/..", "runs", "runs/newer/model"):
        runs("delete", reference, "--yes", expect=2)
    assert [path.name for path in (root / "runs").iterdir()] == ["newer"]


def put_squeue(root, script):
    path = root.parent / "bin/squeue"
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


IN_JOB_7 = {"cluster": {"slurm": {"job_id": "7", "restart_count": None}}}


@BOTH
@pytest.mark.parametrize(
    ("job", "is_refused"),
    [
        ("7\tPENDING\tother\t/elsewhere", True),  # requeued
        ("8\tPENDING\ta\tROOT", True),  # a resume
        ("9\tPENDING\tb\tROOT", True),  # a fork
        ("8\tPENDING\ta\t/another/project", False),
        ("70\tRUNNING\tb\tROOT", False),
    ],
)
def test_a_run_that_waits_in_slurm_is_refused(root, runs, verb, job, is_refused):
    run = ended_run(root, status="stopped", **IN_JOB_7)
    Submission(["a"], []).write(root / "runs", "9")
    put_squeue(root, f"echo '{job.replace('ROOT', str(root))}'")
    said = runs(verb, "a", "--yes", expect=2 if is_refused else 0)
    assert ("scancel" in said, bool(run.checkpoints())) == (is_refused, is_refused)


def test_a_job_may_clean_up_after_itself_and_a_silent_slurm_is_not_taken_for_an_empty_one(
    root, runs, monkeypatch
):
    for name in "abc":
        ended_run(root, name, status="stopped", **IN_JOB_7)
    assert "has no squeue" in runs("delete", "a", "--yes")
    put_squeue(root, "echo 'Unable to contact slurm controller' >&2; exit 1")
    assert "Unable to contact" in runs("delete", "b", "--yes", expect=2)
    put_squeue(root, "echo '7\tRUNNING\tbash\t/'")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    runs("delete", "b", "--yes")


def test_a_model_that_a_queued_job_starts_from_is_not_deleted(root, runs):
    run = ended_run(root)
    Submission([], [str(run.model)]).write(root / "runs", "9")
    put_squeue(root, "echo '9\tPENDING\twb\t/'")
    assert "Slurm job 9" in runs("delete", "a", "--yes", expect=2)
    runs("prune", "a", "--yes")


def warned(runs, *arguments):
    findings = runs(*arguments, "--yes", "--json")["findings"]
    return {each["where"]: each["message"] for each in findings if each["level"] == "warning"}


@pytest.mark.parametrize("has_moved", [False, True])
def test_every_run_that_depends_on_a_model_is_named(tmp_path, root, runs, has_moved):
    first = write_project(tmp_path / "first") if has_moved else root
    base = ended_run(first, losses=(1.0,))
    model = str(base.model)

    def add(name, status="stopped", changes=None, **job):
        return ended_run(first, name, status, (1.0,), changes, **job)

    add("by-latest", changes={"model": "run:latest"}, model=model)
    add("by-path", "finished", {"model": "runs/a/model"}, model=model)
    add(
        "rewarded",
        changes={"objective": "ppo", "ppo.reward_model": "run:latest"},
        extras={"reward_model": model},
    )
    add("templated", changes={"data.chat_template": "runs/a/model/config.json"})
    adapter = add("adapter", "finished")
    make_adapter(adapter, model)
    add("on-adapter", model=str(adapter.model))
    add("linked").model.symlink_to("../a/model")
    add("ab", "finished")
    add(
        "unrelated",
        changes={"model": "run:ab", "ppo.reward_model": "run:a"},
        model=str(first / "runs/ab/model"),
    )
    if has_moved:
        (first / "runs").rename(root / "runs")
    (root / "wb.yaml").write_text("model: run:a\n")

    assert warned(runs, "prune", "a") == {}
    found = warned(runs, "delete", "a")
    names = ["by-latest", "by-path", "rewarded", "templated", "adapter", "on-adapter", "linked"]
    assert list(found) == [*(f"run {name}" for name in names), "wb.yaml"]
    assert "cannot be loaded" in found["run adapter"]
    assert "ppo.reward_model" in found["run rewarded"]
    assert "still loads" in found["run by-path"]
    assert warned(runs, "delete", "ab", "unrelated") == {}


def test_the_model_of_a_live_run_is_not_deleted_even_on_another_disk(tmp_path, root, runs):
    (tmp_path / "disk").mkdir()
    (root / "runs").symlink_to(tmp_path / "disk")
    live_run(root, "b", model=str(root / "runs/a/model"))
    ended_run(root)
    for reference in ("a", "latest"):
        assert "run b: is starting, and depends on a" in runs("delete", reference, "--yes", expect=2)
    runs("prune", "a", "--yes")


def test_a_run_that_was_moved_away_and_linked_back_still_has_its_dependants_here(tmp_path, root, runs):
    link = ended_run(root, "p-one").path
    (tmp_path / "disk").mkdir()
    moved = link.rename(tmp_path / "disk/moved")
    link.symlink_to(moved)
    attempt = live_run(root, "b", model=str(link / "model"))
    assert "run b: is starting, and depends on p-one" in runs("delete", moved, "--yes", expect=2)
    Outcome("stopped").write(attempt.outcome)
    pipeline = Pipeline(root, "p", runs={"one": "p-one"})
    pipeline.claim(Cluster())
    Outcome("stopped").write(pipeline.folder.outcome)
    assert warned(runs, "prune", moved) == {}
    assert list(warned(runs, "delete", moved)) == ["run b", "pipeline p"]


@pytest.mark.parametrize("status", ["stopped", "failed", "lost"])
def test_no_report_of_a_pruned_run_advises_a_resume(root, runs, status):
    run = ended_run(root, status=status)
    if status != "stopped":
        Outcome(status, "it was killed", resume_advice(run)).write(run.attempts()[0].outcome)
    assert "--resume a" in runs("show", "a")
    runs("prune", "a", "--yes")
    for said in (runs("show", "a"), runs("stop", "a", expect=2)):
        assert "It was pruned" in said and "--resume" not in said
    assert runs("list", "--json")[0]["pruned"] is True


def test_a_pipeline_is_named_and_while_it_runs_keeps_what_it_needs(root, runs):
    ended_run(root, "p-one")
    ended_run(root, "p-two", "stopped")
    pipeline = Pipeline(root, "p", runs={"one": "p-one", "two": "p-two"})
    pipeline.claim(Cluster())
    for arguments in (["delete", "p-one"], ["prune", "p-two"]):
        assert "pipeline p: is running" in runs(*arguments, "--yes", expect=2)
    assert warned(runs, "prune", "p-one") == {}
    Outcome("stopped").write(pipeline.folder.outcome)
    assert "could not be continued" in warned(runs, "prune", "p-two")["pipeline p"]
    assert "train that again" in warned(runs, "delete", "p-one")["pipeline p"]


@BOTH
def test_a_sweep_is_named_for_a_trial_that_it_has_not_dropped(root, runs, verb):
    TrialRecord("s", {}, dropped="outscored").write(ended_run(root, "s-1", "stopped"))
    TrialRecord("s", {}).write(ended_run(root, "s-2", "stopped"))
    (root / "runs/.sweeps/s").mkdir(parents=True)
    with FileLock(root / "runs/.sweeps/s/claim.lock"):
        assert warned(runs, verb, "s-1") == {}
        assert "sweep s: is running" in runs(verb, "s-2", "--yes", expect=2)
    assert "s-2" in runs(verb, "s", "--yes", expect=2).partition("Name its runs")[2]
    assert list(warned(runs, verb, "s-2")) == ["sweep s"]


@BOTH
@pytest.mark.parametrize(
    "linked", ["checkpoints", "checkpoints/step-1", "checkpoints/step-3/wb.json", "model", "."]
)
def test_no_link_is_followed_out_of_a_run(tmp_path, root, runs, verb, linked):
    path = ended_run(root).path / linked
    (tmp_path / "outside").mkdir()
    path.symlink_to(path.rename(tmp_path / "outside/moved"))
    before = files_of(tmp_path / "outside")
    if linked == ".":
        for reference in ("a", "latest", "runs/a/"):
            assert "is a link" in runs(verb, reference, "--yes", expect=2)
    else:
        runs(verb, "a", "--yes")
        assert (root / "runs/a").exists() == (verb == "prune")
    assert before and files_of(tmp_path / "outside") == before


@pytest.mark.slow
def test_a_killed_pruning_loses_no_weights_and_the_same_command_completes_it(root, runs):
    original = ended_run(root, "original", "stopped")
    for change in itertools.count(1):
        run = Run(shutil.copytree(original.path, root / "runs/a"))
        was_killed = is_killed_at(change, lambda run=run: prune_run(plan_pruning(RunReader(run))))
        assert not any(map(damage, run.checkpoints().values()))
        assert_keeps(run, list(run.kept_weights()))
        assert {2, 3} <= run.checkpoints().keys() | run.kept_weights().keys()
        assert 3 in run.checkpoints() or was_pruned(run)
        prune_run(plan_pruning(RunReader(run)))
        assert_keeps(run, [2, 3])
        assert not [*run.checkpoint_folder.iterdir(), *run.weights_folder.glob(".*")]
        shutil.rmtree(run.path)
        if not was_killed:
            break
    assert change > 15


@pytest.mark.parametrize("change", [1, 2, 3, 10, 15])
def test_a_killed_deletion_leaves_a_whole_run_or_none(root, runs, change):
    run = ended_run(root)
    before = files_of(run.path)
    assert is_killed_at(change, lambda: delete_runs([run]))
    if list_runs(root / "runs"):
        assert files_of(run.path) == before
    else:
        assert "`wb runs delete a` finishes that" in runs("list")
    runs("delete", "a", "--yes")
    assert list((root / "runs").iterdir()) == []
