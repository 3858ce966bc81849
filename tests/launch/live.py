"""Starting real runs, and waiting for what they do."""

import contextlib
import time

import psutil
import pytest

from workbench.commands.common.options import overrides
from workbench.commands.starting import Start
from workbench.launch.cluster import Cluster
from workbench.launch.process.spawn import start_supervisor
from workbench.runs.layout import Run
from workbench.runs.reader import RunReader


def until(condition, seconds=240, pause=0.05):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if result := condition():
            return result
        time.sleep(pause)
    pytest.fail(f"waited in vain for the condition on line {condition.__code__.co_firstlineno}")


def start(root, *assignments, name=None, resume=None):
    """As `wb train --detach` does, without another interpreter's start."""
    with contextlib.chdir(root):
        attempt = Start.of(overrides(list(assignments)), name, resume).attempt(Cluster())
    start_supervisor(attempt, 0)
    return RunReader(attempt.run)


def opened(root, name):
    until((root / "runs" / name / "run.json").exists)
    return RunReader(Run(root / "runs" / name))


def reaches(reader, step):
    until(lambda: (reader.poll(), reader.step >= step or not reader.is_live)[1], pause=0.01)
    assert reader.step >= step, reader.outcome


def ends(reader, seconds=240):
    until(lambda: (reader.poll(), not reader.is_live)[1], seconds)
    return reader


def processes_of(folder):
    found = psutil.process_iter(["cmdline"])
    return [
        process for process in found if any(str(folder) in part for part in process.info["cmdline"] or [])
    ]


def assert_nothing_is_left(root):
    until(lambda: not processes_of(root), seconds=20)
    assert list(root.parent.glob("tmp/wb-*")) == []
