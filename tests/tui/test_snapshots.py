import time

import pytest

from tests.folders import busy_run
from tests.tui.driving import drive
from tests.tui.scored import scored_run, trial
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


def test_the_scores_the_rows_and_a_sweep_in_a_small_terminal(tmp_path):
    single = scored_run(tmp_path, "a", {0: range(11), 10: [2, 3, 4, 7, 9], 20: [3, 7], 30: [3, 5, 7]})
    trials = [
        trial(tmp_path, 1, 1e-5, {0: range(11), 10: range(2, 9)}, "it was behind"),
        trial(tmp_path, 2, 1e-3, {0: range(11), 10: [1, 2, 3], 20: [1, 2], 30: [1, 2]}),
    ]

    async def one_run(user):
        for key, name in [("2", "scores"), ("9", "evals")]:
            await user.press(key)
            await user.matches(name)

    async def sweep(user):
        await user.matches("sweep")
        await user.press("9")
        await user.matches("flips")

    drive(one_run, single)
    drive(sweep, *trials, sweep="grid")


def test_the_overview_of_a_large_terminal(tmp_path):
    drive(lambda user: user.matches("overview-large"), busy_run(tmp_path, "first"), size=(200, 60))
