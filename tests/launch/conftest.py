from contextlib import suppress

import psutil
import pytest

from tests.launch.live import processes_of
from tests.launch.network import two_namespaces
from tests.projects import write_project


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
