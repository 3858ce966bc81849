"""Real runs that are stopped, signalled, hung and killed."""

import os
import resource
import signal
import subprocess
from unittest.mock import patch

import psutil
import pytest

from tests.cli import COMMAND, wb, wb_json
from tests.folders import live_run
from tests.launch.live import assert_nothing_is_left, ends, opened, processes_of, reaches, start, until
from workbench.commands.common.follow import Interrupts
from workbench.errors import WorkbenchError
from workbench.runs.checkpoints import damage
from workbench.runs.liveness import Heartbeat

ENDLESS = "train.steps=100000"


def in_foreground(root, *arguments):
    """As from a terminal, even if the tests run under nohup, whose ignored SIGHUP a child would inherit."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        command = [*COMMAND, "train", *arguments]
        return subprocess.Popen(
            command, cwd=root, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
        )
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_run_from_start_to_inspect(root):
    (root / "random.py").write_text("raise SystemExit('a worker imported from the project')")
    run = wb_json("train", "--steps", 3, "--name", "a", cwd=root / "data")
    assert (run["status"], run["step"], run["error"], run["pids"]) == ("finished", 3, None, [])
    assert [entry["step"] for entry in run["metrics"]] == [1, 2, 3]
    assert run["environment"]["versions"]["deepspeed"]
    assert wb_json("runs", "list", cwd=root / "data") == [{k: v for k, v in run.items() if k != "metrics"}]
    assert len({file.stat().st_mode for file in (root / "runs/a/model").iterdir()}) == 1
    assert wb_json("inspect", "a", cwd=root / "data")["total"]["tensors"] == 21
    assert "step 3/3" in wb("watch", run["path"], cwd=root.parent).stdout
    assert "exists" in wb("train", "--name", "a", cwd=root / "data", expect=2).stderr
    assert wb_json("train", "--resume", "a", cwd=root / "data") == run
    assert_nothing_is_left(root)


def test_signals_save_and_the_run_outlives_its_terminal(root):
    command = in_foreground(root, "--name", "a", "--set", ENDLESS)
    reader = opened(root, "a")
    reaches(reader, 2)
    with pytest.raises(WorkbenchError, match="cannot be resumed a second time"):
        start(root, resume="a")
    command.send_signal(signal.SIGINT)
    assert command.wait(120) == 130
    assert (ends(reader).status, list(reader.run.checkpoints())) == ("stopped", [reader.step])
    assert "wb train --resume a" in command.stdout.read()

    stopped_at = reader.step
    command = in_foreground(root, "--resume", "a")
    until(lambda: (reader.poll(), reader.step > stopped_at)[1])
    command.send_signal(signal.SIGHUP)
    command.wait(120)
    reaches(reader, reader.step + 20)
    os.kill(reader.pids[0], signal.SIGUSR1)
    assert (ends(reader).status, max(reader.run.checkpoints())) == ("stopped", reader.step)
    assert [entry["step"] for entry in reader.metrics] == list(range(1, reader.step + 1))
    assert_nothing_is_left(root)


@pytest.mark.slow
def test_a_hung_rank_is_reported_with_stacks_and_can_recover(root):
    reader = start(root, ENDLESS, "launch.nproc=2", "launch.stall_seconds=2", "train.save_every=0")
    reaches(reader, 2)
    sockets = [found for process in processes_of(root) for found in process.net_connections()]
    assert {found.laddr.ip for found in sockets} == {"127.0.0.1"}

    hung = psutil.Process(reader.pids[1])
    hung.suspend()
    until(lambda: (reader.poll(), "rank 1 is suspended" in (reader.outcome.error or ""))[1])
    assert reader.status == "stalled"
    assert "rank 0 is at" in reader.outcome.error
    assert "loop.py" in reader.attempt.stack(0).read_text()
    hung.resume()
    until(lambda: (reader.poll(), reader.status == "running")[1])
    assert "stopped" in wb("runs", "stop", "latest", cwd=root).stdout
    assert list(ends(reader).run.checkpoints()) == [reader.step]
    assert_nothing_is_left(root)


@pytest.mark.slow
@pytest.mark.parametrize("emptied", [["node-0.heartbeat.json"], ["node-0.heartbeat.json", "outcome.json"]])
def test_a_run_whose_small_files_a_power_cut_has_emptied_is_lost_and_resumes(root, emptied):
    reader = start(root, ENDLESS, name="a")
    reaches(reader, 2)
    reader.attempt.request("stop").touch()
    saved = ends(reader).step
    assert_nothing_is_left(root)
    reader.attempt.outcome.unlink()
    for name in emptied:
        (reader.attempt.path / name).write_bytes(b"")
    assert [run["status"] for run in wb_json("runs", "list", cwd=root)] == ["lost"]

    reader = start(root, resume="a")
    reaches(reader, saved + 2)
    reader.attempt.request("stop").touch()
    assert (ends(reader).status, reader.job.start_step) == ("stopped", saved)
    assert [entry["step"] for entry in reader.metrics] == list(range(1, reader.step + 1))
    assert_nothing_is_left(root)


def test_a_second_ctrl_c_ends_it_at_once(root):
    attempt = live_run(root)
    with patch("signal.signal") as install:
        Interrupts(attempt)
    handle = install.call_args.args[1]
    for number in (signal.SIGTERM, signal.SIGINT):
        handle(number, None)
        assert (attempt.request("stop").exists(), attempt.request("kill").exists()) == (True, False)
    handle(signal.SIGINT, None)
    assert attempt.request("kill").exists()


def test_stopping_while_the_model_loads_ends_at_once(root):
    reader = start(root)
    os.kill(int(Heartbeat.read(reader.attempt, 0).supervisor[0]), signal.SIGTERM)
    assert (ends(reader).status, reader.step) == ("stopped", 0)
    assert_nothing_is_left(root)


def test_a_failed_worker_gives_its_cause_in_a_few_lines(root):
    broken = "deepspeed.overrides={optimizer: {params: {foreach: true}}}"  # which torch refuses beside fused
    result = wb("train", "--nproc", 2, "--set", broken, cwd=root, expect=1)
    cause = result.stderr.partition("error:")[2]
    assert "foreach" in cause
    assert len(cause.splitlines()) <= 4
    assert_nothing_is_left(root)


def test_a_write_that_fails_leaves_the_last_checkpoint_intact(root):
    reader = start(root, ENDLESS, "train.save_every=2", "train.keep_checkpoints=1")
    until(reader.run.checkpoints)
    reader.poll()
    resource.prlimit(reader.pids[0], resource.RLIMIT_FSIZE, (300_000, 300_000))
    assert (ends(reader).status, "disk is full" in reader.outcome.error) == ("failed", True)
    assert [damage(folder) for folder in reader.run.checkpoints().values()] == [None]
    assert list(reader.run.path.rglob("*.tmp")) == []
    assert_nothing_is_left(root)
