import math
import random
from dataclasses import replace

import pytest

from tests.cli import call
from tests.folders import add_steps, live_run
from workbench.runs import lines
from workbench.runs.curves import Curves
from workbench.runs.layout import Run
from workbench.runs.liveness import Heartbeat
from workbench.runs.outcome import Outcome
from workbench.runs.reader import RunReader
from workbench.views.alerts import alerts
from workbench.views.runs import step_line


def falling(count=200, seed=0, noise=0.08):
    rng = random.Random(seed)
    return [(1 + 9 / (1 + step / 8)) * rng.lognormvariate(0, noise) for step in range(count)]


def said(attempt):
    return [alert.headline for alert in alerts(Curves(RunReader(attempt.run)))]


def evaluate(attempt, values, **series):
    for step, value in enumerate(values, 1):
        add_steps(attempt, [1.0], step, **series)
        lines.append(attempt.records, {"kind": "eval", "step": step, "eval_loss": value})


FLAT, ZEROS = [1.0] * 40, [0.0] * 40
SEARCH = {
    "loss_scale": [2.0 ** max(32 - step, 14) for step in range(40)],
    "skipped": [n < 18 for n in range(40)],
}


@pytest.mark.parametrize(
    ("losses", "series", "expected"),
    [
        ([*FLAT, 2.0, *FLAT], {}, "The loss spiked at step 41, from 1 to 2"),
        ([5, 4.5, 4, 3.7, 3.5, 3.3, 9, 3], {}, "The loss spiked at step 7"),
        ([*FLAT, math.nan, 1, math.inf], {}, "not finite in 2 steps, first at step 41"),
        (
            [*FLAT, *(1 + step / 40 for step in range(40))],
            {},
            "The loss has climbed since step 10, from 1 to 1.86",
        ),
        (FLAT, {"loss_scale": [2.0 ** min(16, 48 - step) for step in range(40)]}, "has fallen to 512"),
        (FLAT, {"loss_scale": [1] * 40, "skipped": [True] * 40}, "The last 10 steps were all skipped"),
        (ZEROS, {"reward": FLAT, "kl": [-0.3] * 40}, "The KL has stayed negative, at about -0.3"),
        (ZEROS, {"reward": FLAT, "no_signal": FLAT}, "No learning signal: in 100%"),
        (FLAT, SEARCH, None),
        ([*ZEROS[:30], 5.0], {"reward": FLAT, "kl": [-0.01, 0.01] * 20, "no_signal": [0.5] * 40}, None),
        ([0.69, *[0.001] * 30, 0.02], {}, None),
    ],
)
def test_each_trouble_is_named_and_nothing_else(tmp_path, losses, series, expected):
    add_steps(attempt := live_run(tmp_path), losses, **series)
    assert [expected in headline for headline in said(attempt)] == ([True] if expected else [])


def test_healthy_noisy_runs_raise_no_alarm(tmp_path):
    for seed in range(10):
        add_steps(attempt := live_run(tmp_path, str(seed)), falling(1000, seed))
        assert said(attempt) == []


def test_rising_evaluations_count_only_when_they_last(tmp_path):
    evaluate(rising := live_run(tmp_path, "rising"), [3, 2, 2.1, 2.2])
    evaluate(blip := live_run(tmp_path, "blip"), [3, 2, 2.4, 1.9, 2.0])
    assert (said(rising), said(blip)) == (["Evaluation loss is rising: 2 at step 2, 2.2 now"], [])


@pytest.mark.parametrize(("later", "count"), [(-0.2499, 0), (-0.2, 1)])
def test_a_reward_that_has_hardly_moved_is_not_said_to_fall(tmp_path, later, count):
    evaluate(attempt := live_run(tmp_path), [-0.25, later, later], reward=[0.25])
    assert sum("is rising" in headline for headline in said(attempt)) == count


def test_a_stall_is_an_alert(tmp_path):
    attempt = live_run(tmp_path)
    replace(Heartbeat.now(attempt), stall="rank 0 is in backward").write(attempt, 0)
    assert said(attempt) == ["The run has stalled: rank 0 is in backward"]


def test_runs_show_draws_the_curve_and_gives_the_alerts(tmp_path, monkeypatch, capsys):
    add_steps(attempt := live_run(tmp_path), [*FLAT, 2.0, *FLAT, math.nan])
    Outcome("failed", "the loss is not finite").write(attempt.outcome)
    _, out, _ = call(monkeypatch, capsys, tmp_path, "runs", "show", "a")
    top = next(line for line in out.splitlines() if line.lstrip().startswith("2┤"))
    assert top.endswith("×")
    middle = (top.index("┤") + len(top)) / 2  # step 41 of 82, however wide the console is
    dots = [place for place, glyph in enumerate(top) if "⠀" < glyph <= "⣿"]
    assert [abs(place - middle) < 3 for place in dots] in ([True], [True, True])
    assert "spiked at step 41" in out
    assert "wb doctor run:a" in out


def test_runs_show_and_list_lead_with_the_reward(tmp_path, monkeypatch, capsys):
    add_steps(live_run(tmp_path), [0.0, 0.0], reward=[0.25, 0.75], kl=[0, 0.125])
    assert "reward by step" in call(monkeypatch, capsys, tmp_path, "runs", "show", "a")[1]
    assert "0.75" in call(monkeypatch, capsys, tmp_path, "runs", "list")[1]
    reader = RunReader(Run(tmp_path / "runs/a"))
    assert "reward 0.7500  kl 0.1250" in step_line(reader, reader.metrics[1])
