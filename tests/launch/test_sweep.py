"""Sweeps through real workers."""

import json
import os
import signal
import subprocess
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest

from tests.cli import COMMAND, call, wb_json
from tests.launch.live import ends, opened, processes_of, reaches, until
from tests.projects import create, project_at
from tests.worker.faults import EVERY_STEP, Faults
from tests.worker.many import train_all
from workbench.commands import sweep as sweep_command
from workbench.hardware import Hardware
from workbench.launch.sweep import runner
from workbench.runs.layout import Run
from workbench.runs.reader import RunReader
from workbench.runs.sweeps import TrialRecord, sweep_runs

pytestmark = pytest.mark.slow


@pytest.fixture
def faults():
    """By a trial's name, the faults of its attempts."""
    return {}


@pytest.fixture
def sweep(root, faults, monkeypatch, capsys):
    """Run `wb sweep --json` in this process, with forked workers, which start sooner than a supervisor's."""
    monkeypatch.setattr(runner, "start_supervisor", lambda *call: train(call[0]))

    def train(attempt):
        [reader] = train_all([attempt], root.parent, faults=faults, keep_going=True).values()
        if reader.status == "failed":  # a worker's own report, which the forked ones do not write
            reader.outcome.write(attempt.failure(0))

    def run(*flags, expect=0):
        code, out, err = call(monkeypatch, capsys, root, "sweep", "--json", *flags)
        assert code == expect, err
        return json.loads(out), err

    return run


def column(report, key):
    return [trial[key] for trial in report["trials"]]


def assert_is_the_run_alone(root, name, changes):
    alone = train_all([create(project_at(root, changes), "alone")], root.parent)["alone"]
    winner = opened(root, name)
    for key in ("loss", "lr", "grad_norm"):
        assert [entry[key] for entry in winner.metrics] == [entry[key] for entry in alone.metrics]
    assert alone.evaluations.items() <= winner.evaluations.items()
    weights = [(reader.run.model / "model.safetensors").read_bytes() for reader in (winner, alone)]
    assert weights[0] == weights[1]
    return alone


def test_the_winner_is_bit_for_bit_the_run_alone_and_losers_stop_early(root, sweep, faults):
    faults["s-6"] = Faults(nan_loss_at=EVERY_STEP)
    faults["s-7"] = Faults(error_in_forward=True)
    changes = {"train.steps": 15, "train.eval_every": 5, "train.max_skipped_steps": 2}
    changes |= {"train.dropout": 0.1, "data.eval_fraction": 0.25}
    flags = ["--name", "s", "--vary", "train.lr=0,1e-5,1e-4,3e-4,3e-3,4e-3,5e-3,100"]
    flags += [f"--set={key}={value}" for key, value in changes.items()]
    report, err = sweep(*flags)

    assert (report["best"], column(report, "steps")) == ("s-5", [3, 6, 6, 15, 15, 2, 0, 3])
    assert column(report, "status") == [*["outscored"] * 4, "best", "diverged", "failed", "diverged"]
    assert all(words in err for words in ("s-6 diverged", "s-7 failed", "s-8 diverged"))
    alone = assert_is_the_run_alone(root, "s-5", changes | {"train.lr": 3e-3})
    assert report["trials"][4]["score"] == alone.best["eval_loss"]

    runs = sweep_runs(root / "runs", "s")
    assert [TrialRecord.read(run).values for run in runs] == column(report, "values")
    assert [run.name for run in runs if not TrialRecord.read(run).dropped] == ["s-5"]
    assert [list(run.checkpoints()) for run in runs[:4]] == [[3], [6], [6], [15]]
    attempts = [run.attempts() for run in runs]
    assert sweep(*flags)[0] == report and [run.attempts() for run in runs] == attempts


def test_an_outscored_trial_comes_back_if_the_leaders_diverge(sweep, faults):
    faults["s-2"] = faults["s-3"] = Faults(nan_loss_at=range(5, 11))
    report, _ = sweep("--name", "s", "--vary", "train.lr=1e-5,1e-3,3e-3", "--set=train.max_skipped_steps=2")
    assert (column(report, "status"), column(report, "steps")) == (["best", *["diverged"] * 2], [10, 6, 6])


def test_a_full_disk_a_common_failure_and_a_stop_drop_no_trial(sweep, faults):
    flags = ["--name", "s", "--vary", "train.lr=1e-4,3e-3", "--steps", 4]
    for fault, status, words in [
        (Faults(disk_full=True), 1, "Free some space"),
        (Faults(error_in_forward=True), 1, "no trial is left to rank"),
        (Faults(stop_at=2), 0, "The same command continues it"),
    ]:
        faults["s-1"] = faults["s-2"] = fault
        report, err = sweep(*flags, expect=status)
        assert (report["best"], column(report, "status"), words in err) == (None, ["waiting"] * 2, True)
    faults.clear()
    assert sweep(*flags)[0]["best"] == "s-2"


def test_every_trial_starts_from_the_run_that_was_latest_at_the_start(root, sweep):
    train_all([create(project_at(root, {"train.steps": 1}), "start")], root.parent)
    report, _ = sweep("--vary", "train.lr=1e-4,3e-3", "--steps", 1, "--model", "run:latest")
    assert {opened(root, name).job.model for name in column(report, "name")} == {
        str(root / "runs/start/model")
    }


def test_trials_train_side_by_side_each_on_a_gpu_of_its_own(root, monkeypatch, capsys):
    """Only the sweep sees the made-up GPUs, so the workers train on the CPU."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,3")
    monkeypatch.setattr(sweep_command, "detect", lambda: replace(Hardware(), gpus=("H100", "H100")))
    start, held = runner.start_supervisor, []

    def start_and_look(attempt, node, gpus):
        start(attempt, node, gpus)
        until(lambda: RunReader(attempt.run).pids)
        pids = [pid for run in sweep_runs(root / "runs", "s") for pid in RunReader(run).pids]
        held.append(sorted(psutil.Process(pid).environ()["CUDA_VISIBLE_DEVICES"] for pid in pids))

    monkeypatch.setattr(runner, "start_supervisor", start_and_look)
    flags = ["--name", "s", "--vary", "train.lr=1e-4,1e-3,3e-3", "--no-halving", "--steps", 2]
    code, out, err = call(monkeypatch, capsys, root, "sweep", *flags)
    assert (code, "Best: s-3 (train.lr=0.003)" in out) == (0, True), err
    assert held[:2] == [["7"], ["3", "7"]] and held[2] in (["3"], ["7"], ["3", "7"])
    assert opened(root, "s-3").job.settings["launch"]["nproc"] == 1


def test_a_sweep_survives_a_hangup_ctrl_c_and_kills(root):
    flags = ["sweep", "--vary", "train.lr=1e-5,1e-4,3e-3", "--steps", "100"]

    def begin():
        return subprocess.Popen(
            [*COMMAND, *flags],
            cwd=root,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )

    # Its terminal goes, and it still starts the next trial. Then Ctrl-C saves that one.
    command = begin()
    opened(root, "sweep-1-1")
    command.stderr.close()
    command.send_signal(signal.SIGHUP)
    second = opened(root, "sweep-1-2")
    reaches(second, 1)
    command.send_signal(signal.SIGINT)
    assert command.wait(120) == 130
    assert (ends(second).status, max(second.run.checkpoints())) == ("stopped", second.step)
    assert not Run(root / "runs/sweep-1-3").path.exists()

    # Everything is killed in the last rung, the worker first.
    command = begin()
    third = opened(root, "sweep-1-3")
    until(lambda: len(third.run.attempts()) == 2)
    reaches(third, 41)
    command.kill()
    for pid in third.pids:
        os.kill(pid, signal.SIGKILL)
    command.communicate()
    assert ends(third).status == "failed"
    for process in processes_of(root):
        with suppress(psutil.Error):
            process.kill()

    report = wb_json(*flags, cwd=root)
    assert (report["best"], column(report, "steps")) == ("sweep-1-3", [40, 100, 100])
    assert_is_the_run_alone(root, "sweep-1-3", {"train.steps": 100, "train.lr": 3e-3})
