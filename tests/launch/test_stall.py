import os

import pytest

from tests.folders import live_run
from workbench.launch.process import stall


@pytest.mark.parametrize(("content", "patience"), [(b"", 30), (b"saving", 600)])
def test_a_save_is_given_longer_than_a_step(tmp_path, monkeypatch, content, patience):
    clock = [0.0]
    monkeypatch.setattr(stall.time, "monotonic", lambda: clock[0])
    attempt = live_run(tmp_path)
    watch = stall.StallWatch(attempt, 0, "auto")
    for second, written in enumerate([b"", b"", content], 1):
        clock[0] = second
        attempt.progress(0).write_bytes(written)
        os.utime(attempt.progress(0), (second, second))
        watch.check({})
    for waited, expected in [(patience - 1, False), (patience + 1, True)]:
        clock[0] = 3 + waited
        watch.check({})
        assert bool(watch.report) == expected


def test_a_disk_that_cannot_be_read_is_a_stall_and_no_failure(tmp_path, monkeypatch):
    attempt = live_run(tmp_path)
    for path in (attempt.progress(0), attempt.stack(0)):
        path.unlink(missing_ok=True)
        path.symlink_to(path)
    monkeypatch.setattr(stall, "DISK_SECONDS", 0)
    watch = stall.StallWatch(attempt, 0, "auto")
    watch.check({0: 1 << 30})  # no process has this id
    assert watch.report.endswith("rank 0 does not answer")
