"""Stopping a run after an exact step, however fast or slow the machine is."""

import json
import time

from tests.release.versions import TIMEOUT, WB


def start_and_hold(version, command, root, run, step, env=None):
    """Start a command that trains `run`, and return its process once the worker waits at the end of `step`.

    The worker goes on when it is asked to stop. `hold` in startup/sitecustomize.py makes it wait.
    """
    attempt = root / "runs" / run / "attempts/1"
    hold = {"PIN_HOLD_ATTEMPT": str(attempt), "PIN_HOLD_STEP": str(step)}
    process = version.start(command, root, hold | (env or {}))
    deadline = time.monotonic() + TIMEOUT
    while not (attempt / "held").exists():
        assert process.poll() is None, f"{run} ended before step {step}: {process.communicate()}"
        assert time.monotonic() < deadline, f"{run} did not reach step {step}"
        time.sleep(0.1)
    return process


def assert_stopped(version, root, run, step):
    """Check that this version trained `run` up to `step`, and saved it there."""
    report = json.loads(version.run([*WB, "runs", "show", run, "--json"], root))
    assert (report["status"], report["step"]) == ("stopped", step)
    assert (root / "runs" / run / f"checkpoints/step-{step}").is_dir()
    version.assert_trained(root / "runs" / run, attempt=1)


def train_and_stop(version, root, name, run, step):
    """Run `wb train --name NAME`, stop `run` after `step` with `wb runs stop`, and return train's JSON."""
    process = start_and_hold(version, [*WB, "train", "--name", name, "--json"], root, run, step)
    version.run([*WB, "runs", "stop", run], root)
    report = json.loads(version.finish(process))
    assert_stopped(version, root, run, step)
    return report


def assert_resumed(version, root, run, step):
    """Check that this version continued `run` from `step`. Starting again would give the same curve."""
    version.assert_trained(root / "runs" / run, attempt=2)
    records = (root / "runs" / run / "attempts/2/records.jsonl").read_text().splitlines()
    steps = [record["step"] for record in map(json.loads, records) if record["kind"] == "step"]
    assert steps[0] == step + 1
