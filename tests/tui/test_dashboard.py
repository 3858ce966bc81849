import asyncio
import math
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.folders import add_steps, live_run
from workbench.runs import lines
from workbench.runs.outcome import Outcome
from workbench.runs.reader import RunReader
from workbench.tui import dashboard
from workbench.tui.thinning import thin


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(dashboard, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(dashboard, "LINGER_SECONDS", 0.05)


def drive(script, *attempts, size=(80, 24), **options):
    async def run():
        app = dashboard.Dashboard([RunReader(attempt.run) for attempt in attempts], **options)
        async with app.run_test(size=size) as pilot:
            await script(pilot)

    asyncio.run(run())


async def until(pilot, condition):
    for _ in range(400):
        if condition():
            return
        await asyncio.sleep(0.05)
    pytest.fail(screen(pilot))


def screen(pilot):
    return "\n".join(strip.text for strip in pilot.app.screen._compositor.render_strips())


async def sees(pilot, *texts):
    await until(pilot, lambda: all(text in screen(pilot) for text in texts))


def add_parameters(attempt, name="ln.weight", nonfinite=0):
    lines.append(attempt.parameters, {"name": [name], "shape": [[768]], "dtype": ["bfloat16"]})
    statistics = {"mean": [0.125], "std": [0.375], "min": [-2.5], "max": [4.5], "nonfinite": [nonfinite]}
    lines.append(attempt.parameters, {"step": 2, **statistics})


@pytest.mark.parametrize("size", [(80, 24), (160, 50)])
def test_it_follows_a_run_from_empty_to_failed(tmp_path, size):
    attempt = live_run(tmp_path)

    async def script(pilot):
        await sees(pilot, "starting", "fp16 (emulated)")
        add_steps(attempt, [5.5, 4.25])
        lines.append(attempt.records, {"kind": "eval", "step": 2, "eval_loss": 4.75})
        add_parameters(attempt)
        attempt.log(0).write_text("hello from the worker\n")
        await sees(pilot, "running", "step 2/100", "left", "4.25", "4.75", "0.0001", "loss scale", "200")
        await sees(pilot, "ln.weight", "bfloat16", "0.125", "0.375", "hello from the worker")
        add_steps(attempt, [math.nan, math.inf, 3e38], first=3)
        await sees(pilot, "not finite", "1 skipped")
        Outcome("failed", "it broke", "Mend it.").write(attempt.outcome)
        await sees(pilot, "failed", "it broke. Mend it.")
        await pilot.press("q")
        await until(pilot, lambda: pilot.app.return_code == 0)

    drive(script, attempt, size=size)


def test_views_resizing_odd_text_and_a_deleted_folder(tmp_path):
    attempt = live_run(tmp_path, model="[bold]m")
    add_steps(attempt, [2.0] * 500)
    add_parameters(attempt, "[/red]\x1b[2J", nonfinite=7)
    attempt.log(0).write_bytes(b"[link=x]\x1b]0;title\x07 \xff\n")

    async def script(pilot):
        await sees(pilot, "[bold]m")
        await pilot.press("2")
        await sees(pilot, "━ learning rate", "━ grad norm", "━ tokens/s", "━ loss scale")
        await pilot.press("3")
        await sees(pilot, r"[/red]\x1b[2J", "1 not finite")
        await pilot.press("4")
        await sees(pilot, r"[link=x]\x1b]0;title\x07")
        await pilot.press("1")
        for size in [(10, 4), (30, 12), (200, 60)]:
            await pilot.resize_terminal(*size)
        shutil.rmtree(attempt.run.path)
        await sees(pilot, "lost", "training loss")

    drive(script, attempt)


def test_quitting_asks_and_can_leave_the_run_alone(tmp_path):
    attempt = live_run(tmp_path)
    before = sorted(tmp_path.rglob("*"))

    async def script(pilot):
        await pilot.press("q")
        await sees(pilot, "Leave it running", "Save and stop")
        await pilot.press("escape", "ctrl+c", "l")
        await until(pilot, lambda: pilot.app.return_code == 0)

    drive(script, attempt)
    assert sorted(tmp_path.rglob("*")) == before


def test_quitting_can_stop_the_run_and_waits_for_it(tmp_path):
    attempt = live_run(tmp_path)

    async def script(pilot):
        await pilot.press("q", "s")
        await sees(pilot, "stopping")
        assert attempt.request("stop").exists()
        Outcome("stopped").write(attempt.outcome)
        await until(pilot, lambda: pilot.app.return_code == 0)

    drive(script, attempt)


def test_ctrl_c_goes_to_the_command_that_started_the_run(tmp_path):
    presses = []

    async def script(pilot):
        await pilot.press("ctrl+c", "ctrl+c")
        assert presses == [1, 1]

    drive(script, live_run(tmp_path), interrupt=lambda: presses.append(1))


def test_several_runs_are_shown_in_turn(tmp_path):
    async def script(pilot):
        for name in ("second", "first"):
            await pilot.press("n")
            await sees(pilot, name)

    drive(script, live_run(tmp_path, "first"), live_run(tmp_path, "second"))


@given(st.integers(3, 5000), st.integers(1, 200), st.integers(0, 99))
def test_thinning_keeps_the_spike_the_dip_and_the_nan(length, columns, seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=length)
    special = rng.choice(length, 3, replace=False)
    values[special] = [99, -99, np.nan]
    kept = thin(values, columns)
    assert set(special) <= set(kept)
    assert len(kept) <= 3 * columns + 2
