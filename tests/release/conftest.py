"""Fixtures for the tests that hold the working tree to what the release, commit 6e95763, does."""

import fcntl
import json
import os

import pytest

# Before they are imported, so that a failed comparison in them shows which values differ.
pytest.register_assert_rewrite("tests.release.golden", "tests.release.stopping")

from tests.release import golden, stopping, versions  # noqa: E402
from tests.release.projects import NAME, write_project  # noqa: E402


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    with versions.release(tmp_path_factory.mktemp("release")) as version:
        yield version


@pytest.fixture(scope="session")
def current(tmp_path_factory):
    with versions.working_tree(tmp_path_factory.mktemp("current")) as version:
        yield version


@pytest.fixture(scope="session")
def golden_results(request, tmp_path_factory):
    """A function from a project's name to what the release learns in it, unbroken, on this machine."""
    recorded = json.loads(golden.FILE.read_text())
    assert recorded["commit"] == versions.RELEASE
    if recorded["machine"] == golden.machine():
        return recorded["projects"].__getitem__

    # The last bits differ between machines, so the release is trained here, once for all of xdist's workers.
    shared = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        shared = shared.parent
    release = request.getfixturevalue("release")

    def train_once(project):
        with (shared / f"golden-{project}.json").open("a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not os.fstat(file.fileno()).st_size:
                json.dump(golden.train(release, tmp_path_factory.mktemp("golden") / project, project), file)
            file.seek(0)
            return json.load(file)

    return train_once


@pytest.fixture(scope="session")
def stopped_project(release, tmp_path_factory):
    """A project whose run the release stopped after step 3. A test that changes it must work on a copy."""
    root = write_project(tmp_path_factory.mktemp("stopped") / "sft", "sft")
    (root / "held-out.jsonl").write_text('{"prompt": "left?", "completion": "right"}\n')
    release.wb("config", "set", "data.eval", "held-out.jsonl", cwd=root)
    stopping.train_and_stop(release, root, NAME, NAME, 3)
    return root
