import time

import pytest

from tests.folders import busy_run
from tests.tui.driving import drive
from workbench.runs.outcome import Outcome


@pytest.fixture
def utc(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "UTC")
        time.tzset()
        yield
    time.tzset()


def test_the_screens_of_a_small_terminal(tmp_path, utc):
    (tmp_path / "project").mkdir()
    first = busy_run(tmp_path / "project", "first")
    second = busy_run(tmp_path / "project", "second", 400, spike=0, changes={"train.lr": 1e-4}, floor=0.7)
    Outcome("finished").write(second.outcome)

    async def script(user):
        for key, name in enumerate(
            ["overview", "curves", "parameters", "layers", "samples", "system", "log"], 1
        ):
            await user.press(str(key))
            await user.matches(name)
        for keys, name in [("1 s enter", "rows"), ("escape question_mark", "help")]:
            await user.press(*keys.split())
            await user.matches(name)
        await user.after("escape r", "2 runs")
        for keys, name in [("home space space", "runs"), ("enter", "overlay"), ("8", "differences")]:
            await user.press(*keys.split())
            await user.matches(name)

    drive(script, first)


def test_the_overview_of_a_large_terminal(tmp_path):
    drive(lambda user: user.matches("overview-large"), busy_run(tmp_path, "first"), size=(200, 60))
