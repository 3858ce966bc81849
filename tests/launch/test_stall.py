import os

import pytest

from tests.folders import live_run
from workbench.launch import stall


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
