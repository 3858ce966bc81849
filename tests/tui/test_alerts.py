import math
import random
from dataclasses import replace

import pytest

from tests.cli import call
from tests.folders import add_steps, live_run
from workbench.objectives import OBJECTIVES, SFT
from workbench.runs import lines
from workbench.runs.curves import Curves
from workbench.runs.layout import Run
from workbench.runs.liveness import Heartbeat
from workbench.runs.outcome import Outcome
from workbench.runs.reader import RunReader
from workbench.views.alerts import alerts
from workbench.views.metrics import charted
from workbench.views.runs import step_line
from workbench.views.settings import side_by_side


def falling(count=200, seed=0, noise=0.08):
    rng = random.Random(seed)
    return [(1 + 9 / (1 + step / 8)) * rng.lognormvariate(0, noise) for step in range(count)]


def headlines(attempt):
    return [alert.headline for alert in alerts(Curves(RunReader(attempt.run)))]


def evaluate(attempt, values, **series):
    for step, value in enumerate(values, 1):
        add_steps(attempt, [1.0], step, **series)
        lines.append(attempt.records, {"kind": "eval", "step": step, "eval_loss": value})


WITH_REWARDS = {"objective": "grpo"}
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
    attempt = live_run(tmp_path, changes=WITH_REWARDS if "reward" in series else {})
    add_steps(attempt, losses, **series)
    assert [expected in headline for headline in headlines(attempt)] == ([True] if expected else [])


def test_healthy_noisy_runs_raise_no_alarm(tmp_path):
    for seed in range(10):
        add_steps(attempt := live_run(tmp_path, str(seed)), falling(1000, seed))
        assert headlines(attempt) == []


def test_rising_evaluations_count_only_when_they_last(tmp_path):
    evaluate(rising := live_run(tmp_path, "rising"), [3, 2, 2.1, 2.2])
    evaluate(blip := live_run(tmp_path, "blip"), [3, 2, 2.4, 1.9, 2.0])
    assert (headlines(rising), headlines(blip)) == (["Evaluation loss is rising: 2 at step 2, 2.2 now"], [])


@pytest.mark.parametrize(("last", "advice"), [(0.7, "eval exact is at its best, 0.7"), (0.5, "overfitting")])
def test_a_rising_loss_is_set_against_the_score_that_decides(tmp_path, last, advice):
    attempt = live_run(tmp_path, changes={"eval.metrics": ["exact"], "eval.best_by": "exact"})
    add_steps(attempt, [1.0] * 4, eval_loss=[3, 2, 2.1, 2.2], eval_exact=[0.1, 0.4, 0.6, last])
    (alert,) = alerts(Curves(RunReader(attempt.run)))
    assert advice in alert.advice


@pytest.mark.parametrize(("later", "count"), [(-0.2499, 0), (-0.2, 1)])
def test_a_reward_that_has_hardly_moved_is_not_said_to_fall(tmp_path, later, count):
    evaluate(attempt := live_run(tmp_path, changes=WITH_REWARDS), [-0.25, later, later], reward=[0.25])
    assert sum("is rising" in headline for headline in headlines(attempt)) == count


def test_a_stall_is_an_alert(tmp_path):
    attempt = live_run(tmp_path)
    replace(Heartbeat.now(attempt), stall="rank 0 is in backward").write(attempt, 0)
    assert headlines(attempt) == ["The run has stalled: rank 0 is in backward"]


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
    add_steps(live_run(tmp_path, changes=WITH_REWARDS), [0.0, 0.0], reward=[0.25, 0.75], kl=[0, 0.125])
    assert "reward by step" in call(monkeypatch, capsys, tmp_path, "runs", "show", "a")[1]
    assert "0.75" in call(monkeypatch, capsys, tmp_path, "runs", "list")[1]
    reader = RunReader(Run(tmp_path / "runs/a"))
    assert "reward 0.7500  kl 0.1250" in step_line(reader, reader.metrics[1])


def test_the_table_gives_a_new_objective_its_lead_metric_section_and_advice(tmp_path, monkeypatch):
    monkeypatch.setitem(OBJECTIVES, "new", replace(SFT, name="new", section="new", lead_metric="reward"))
    attempt = live_run(tmp_path, "a", changes={"objective": "new", "new.group_size": 4})
    other = live_run(tmp_path, "b", changes={"objective": "dpo", "new.group_size": 4})
    assert charted(Curves(RunReader(attempt.run))) == ["reward"]
    add_steps(attempt, ZEROS, no_signal=FLAT)
    (alert,) = alerts(Curves(RunReader(attempt.run)))
    assert alert.advice.endswith("a larger new.group_size.")
    for run, own in [(attempt.run, {"new"}), (other.run, {"dpo"})]:
        sections = {key.partition(".")[0] for key in side_by_side([RunReader(run)])}
        assert sections & {"new", "dpo", "ppo", "grpo"} == own


@pytest.mark.parametrize(("objective", "lead"), [("external", "reward"), ("sft", "loss")])
def test_only_outside_the_table_does_a_recorded_reward_decide_the_lead(tmp_path, objective, lead):
    attempt = live_run(tmp_path, changes={"objective": objective})
    add_steps(attempt, FLAT[:5])
    reader = RunReader(attempt.run)
    assert reader.lead_metric == "loss"
    add_steps(attempt, [1.0], first=6, reward=[0.5])
    reader.poll()
    assert reader.lead_metric == lead


@pytest.mark.parametrize(
    ("loss", "bad_weights", "has_replay", "error", "expected"),
    [
        (math.nan, 0, False, "it broke", True),
        (1.0, 3, False, "it broke", True),
        (1.0, 0, False, "the file 'not finite' is missing", False),
        (math.nan, 0, True, "it broke", False),  # the worker's own fix names the doctor
    ],
)
def test_the_records_and_not_the_message_decide_on_the_doctor(
    tmp_path, loss, bad_weights, has_replay, error, expected
):
    add_steps(attempt := live_run(tmp_path), [1.0, loss])
    lines.append(attempt.parameters, {"name": ["w"]}, {"step": 2, "nonfinite": [bad_weights]})
    if has_replay:
        attempt.run.replay.mkdir()
    Outcome("failed", error).write(attempt.outcome)
    assert ("wb doctor run:a" in alerts(Curves(RunReader(attempt.run)))[0].advice) == expected
