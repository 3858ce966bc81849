"""SIGKILL at seeded points. WB_KILLS=30 makes it the long version."""

import os
import random
import signal
import time

import psutil
import pytest

from tests.launch.live import assert_nothing_is_left, ends, reaches, start, until
from tests.projects import save_gpt2
from workbench.runs.liveness import Heartbeat

KILLS = int(os.environ.get("WB_KILLS", 3))
# The first are fixed, so that the short version has one of each kind.
FIRST = [("rank 1", "saving"), ("supervisor", "training"), ("rank 0", "training")]


def freeze_in_a_save(reader):
    workers = [psutil.Process(pid) for pid in reader.pids]
    staging = reader.run.checkpoint_folder / ".saving.tmp"
    while True:
        until(lambda: any(staging.glob("*/*.pt")), pause=0.001)
        workers[0].suspend()
        until(lambda: workers[0].status() == psutil.STATUS_STOPPED, pause=0.001)
        if any(staging.glob("*/*.pt")):
            return workers[0]
        workers[0].resume()


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_as_the_unbroken_one(root):
    save_gpt2(root, "gpt2-small", n_embd=33, n_layer=1)
    settings = ["model=gpt2-small", "launch.nproc=2", "train.dropout=0.1", f"train.steps={40 + 14 * KILLS}"]
    settings += ["train.save_every=3", "train.eval_every=4", "train.keep_checkpoints=2"]
    unbroken = ends(start(root, *settings, name="unbroken"))

    rng = random.Random(0)
    reader = start(root, *settings, name="killed")
    for number in range(KILLS):
        drawn = (
            rng.choice(["rank 0", "rank 1", "supervisor"]),
            rng.choice(["loading", "training", "training", "saving"]),
        )
        victim, moment = FIRST[number] if number < len(FIRST) else drawn
        frozen = None
        if moment == "loading":
            time.sleep(rng.uniform(0, 6))
        else:
            reaches(reader, reader.job.start_step + rng.randint(2, 6))
            time.sleep(rng.uniform(0, 0.05))
        if moment == "saving":
            frozen = freeze_in_a_save(reader)
        beat = Heartbeat.read(reader.attempt, 0)
        os.kill(
            int(beat.supervisor[0]) if victim == "supervisor" else beat.pids[int(victim[-1])], signal.SIGKILL
        )
        if frozen and victim == "supervisor":
            frozen.resume()
        assert_nothing_is_left(root)
        assert ends(reader).status == ("lost" if victim == "supervisor" else "failed")
        assert victim in reader.outcome.error
        assert "killed" in reader.outcome.error
        assert "`wb train --resume killed`" in reader.outcome.fix
        print(f"kill {number + 1}: {victim}, {moment}, at step {reader.step}")
        reader = start(root, resume="killed")

    def curve(run):
        return [
            {k: v for k, v in entry.items() if k not in ("seconds", "phases", "time")}
            for entry in run.metrics
        ]

    assert ends(reader).status == unbroken.status == "finished"
    assert curve(reader) == curve(unbroken)
    assert len({(run.run.model / "model.safetensors").read_bytes() for run in (reader, unbroken)}) == 1
    assert list(reader.run.checkpoints()) == list(unbroken.run.checkpoints())
    assert list(root.rglob("*.tmp")) == []
    assert_nothing_is_left(root)
