"""Steering a real run with the commands, and the monitors that follow it."""

import json
import os
import signal
import subprocess
import sys
from functools import partial

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.cli import call, wb_json
from tests.launch.live import ends, reaches, start
from tests.worker.oracle import read_lines
from workbench.runs import requests

ENDLESS = [
    "train.steps=100000",
    "train.warmup=0",
    "train.save_every=0",
    "train.eval_every=0",
    "train.batch_size=1",
]


def test_requests_are_served_recorded_and_kept_across_a_resume_from_before_them(root, monkeypatch, capsys):
    runs = partial(call, monkeypatch, capsys, root, "runs")
    reader = start(root, *ENDLESS, "train.schedule=linear", "monitor.tensorboard=true", name="a")
    reaches(reader, 2)
    printed = [runs(*command) for command in (["save", "a"], ["eval", "a"], ["set-lr", "a", "1e-4"])]
    reader.poll()
    assert [record["action"] for record in reader.requests] == ["save", "eval", "set-lr"]
    saved, evaluated, changed = (record["step"] for record in reader.requests)
    assert saved < changed and list(reader.run.checkpoints()) == [saved]
    assert [(code, text.partition("loss")[0]) for code, text, _ in printed] == [
        (0, f"a: saved step {saved}\n"),
        (0, f"a: at step {evaluated}, eval_"),
        (0, f"a: the learning rate is 0.0001 at step {changed + 1}\n"),
    ]
    reaches(reader, changed + 2)
    before = [(entry["lr"], entry["loss"]) for entry in reader.metrics[: changed + 2]]
    assert before[changed - 1][0] > 2e-3 and before[changed][0] == 1e-4 > before[changed + 1][0]

    (pid,) = reader.pids
    os.kill(pid, signal.SIGSTOP)
    send = requests.send
    with monkeypatch.context() as patch:
        patch.setattr(requests, "send", lambda *request: (send(*request), os.kill(pid, signal.SIGKILL))[0])
        code, _, error = runs("set-lr", "a", "0.5")
    assert code == 1 and "ended before it came to `set-lr`" in error
    code, _, error = runs("save", "a")
    assert code == 2 and "it is failed, so there is nothing to save" in error

    reader = start(root, resume="a")
    reaches(reader, changed + 2)
    assert not runs("stop", "a")[0]
    assert [(entry["lr"], entry["loss"]) for entry in ends(reader).metrics[: changed + 2]] == before
    assert [(record["action"], record["step"]) for record in reader.requests][-2:] == [
        ("set-lr", changed),
        ("stop", reader.step),
    ]

    board = EventAccumulator(str(reader.run.path / "tensorboard"), {"scalars": 0}).Reload()
    for name in ("loss", "lr"):
        events = board.Scalars(f"train/{name}")
        assert [event.step for event in events] == list(range(1, reader.step + 1))
        assert [event.value for event in events] == pytest.approx([entry[name] for entry in reader.metrics])
    load = read_lines(reader.attempt.system(0))[0]
    assert 0 < load["ranks"][0]["memory"] < load["memory_used"] <= load["memory_total"]


# An offline run is a log of protocol buffers: 7 bytes of heading, then records in blocks of 32 KiB.
READ_WANDB = """
import json, struct, sys
from wandb.proto.wandb_internal_pb2 import Record
content, at, whole, rows = open(sys.argv[1], "rb").read(), 7, b"", []
while at < len(content):
    _, size, part = struct.unpack_from("<IHB", content, at)
    whole, at = whole + content[at + 7 : at + 7 + size], at + 7 + size
    at += left if (left := -at % 32768) < 7 else 0
    if part in (1, 4):
        items, whole = Record.FromString(whole).history.item, b""
        rows.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in items})
print(json.dumps([row for row in rows if row]))
"""


@pytest.mark.real
def test_wandb_gets_the_same_losses_offline(root, tmp_path):
    packages = tmp_path / "packages"  # apart, since its `wb` would replace ours
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-compile",
        "--target",
        packages,
        "wandb",
    ]
    subprocess.run(install, check=True)
    env = {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CONFIG", "CACHE", "DATA")}
    env |= {f"WANDB_X_DISABLE_{name}": "true" for name in ("STATS", "META", "MACHINE_INFO", "VIEWER")}
    env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}  # which turns its telemetry off too
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(packages)]))
    report = wb_json("train", "--name", "a", "--steps", 3, "--set", "monitor.wandb=trial", cwd=root, env=env)
    (log,) = root.glob("runs/a/wandb/offline-run-*/*.wandb")
    logged = subprocess.check_output([sys.executable, "-c", READ_WANDB, log], env=os.environ | env)
    baseline, *rows = json.loads(logged)
    assert (baseline["_step"], baseline["eval/loss"]) == (0, report["baseline"]["eval_loss"])
    assert [(row["_step"], row["train/loss"], row["eval/loss"]) for row in rows] == [
        (entry["step"], entry["loss"], entry["eval_loss"]) for entry in report["metrics"]
    ]
