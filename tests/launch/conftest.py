from contextlib import suppress

import psutil
import pytest

from tests.launch.live import processes_of
from tests.launch.network import two_namespaces
from tests.projects import write_project
from workbench.ds import render
from workbench.runs.job import Job


@pytest.fixture
def root(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    yield write_project(tmp_path / "project")
    for process in processes_of(tmp_path):
        with suppress(psutil.Error):
            process.kill()


@pytest.fixture
def namespaces():
    yield from two_namespaces()


class Counts:
    """The stage of each rendering of DeepSpeed's JSON, and how many Jobs were made rather than read."""

    def __init__(self):
        self.rendered, self.jobs = [], 0

    def take(self):
        taken = {"render": self.rendered, "Job": self.jobs}
        self.rendered, self.jobs = [], 0
        return taken


@pytest.fixture
def counts(monkeypatch):
    counts, assemble, init, read = Counts(), render.assemble, Job.__init__, Job.read

    def counting_assemble(project, *arguments, **options):
        counts.rendered.append(project.stage)
        return assemble(project, *arguments, **options)

    def counting_init(*arguments, **fields):  # dataclasses.replace comes here too
        counts.jobs += 1
        init(*arguments, **fields)

    def uncounted_read(attempt):
        job = read(attempt)
        counts.jobs -= 1
        return job

    monkeypatch.setattr(render, "assemble", counting_assemble)
    monkeypatch.setattr(Job, "__init__", counting_init)
    monkeypatch.setattr(Job, "read", uncounted_read)
    return counts
