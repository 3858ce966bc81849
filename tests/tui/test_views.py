"""Each view's keys, on values that are known."""

import json
import math
import re
import sys
from dataclasses import replace

import pytest
from textual import events

from tests.folders import add_steps, busy_run, live_run
from tests.tui.driving import drive
from workbench.runs import lines
from workbench.runs.job import Job
from workbench.runs.outcome import Outcome
from workbench.tui import launching


def test_the_cursor_lands_on_a_spike_among_thousands_and_the_frame_follows(tmp_path):
    attempt, losses = live_run(tmp_path, steps=9900), [2 + step % 7 / 100 for step in range(9000)]
    losses[8799], losses[999] = 7.5, 5.5
    add_steps(attempt, losses)

    async def script(user):
        await user.after("left left left", "8,800 7.5")
        await user.after("comma", "8,799 2.06")
        await user.after("full_stop shift+right", "8,801 2.01")
        await user.after("right right right", but="8,801")
        await user.after("home", "scale 1 2 ")
        await user.after("s s", "1,000 5.5")
        await user.after("plus plus plus plus", "zoomed", "800 900 1k 1.1k 1.2k")
        await user.after("x", "by tokens", "90k 100k 110k")
        await user.after("x", "by time", "16m 18m")
        await user.after("end x l", "by step · zoomed · log axis", "8.8k")
        await user.after("minus minus minus minus", "mean of 271", but="zoomed")
        await user.after("m m m", but="mean of")
        await user.after("escape down", "grad norm by step ─", but="at step loss")
        await user.clicks("└", right=9, down=-2)
        await user.sees("1,000 5.5")
        await user.pilot._post_mouse_events([events.MouseScrollUp], offset=(40, 12))
        await user.sees("zoomed")
        await user.after("escape plus plus plus plus", "8.5k")
        add_steps(attempt, [2.0] * 500, first=9001)
        await user.sees("9.4k", but="8.5k")
        await user.after("2 up up", "loss scale 8", "5 of 5")

    drive(script, attempt)


def test_parameters_are_searched_and_sorted_and_problems_come_first(tmp_path):
    attempt, names = live_run(tmp_path), ["h.0.fine", "h.0.frozen", "h.1.dead", "h.1.huge", "h.2.broken"]
    lines.append(attempt.parameters, {"name": names, "shape": [[4]] * 5, "dtype": ["float16"] * 5})
    values = {"mean": [0] * 5, "std": [5, 4, 1, 2, 3], "min": [-1, -1, -1, -6e4, -1], "max": [1] * 5}
    values |= {
        "nonfinite": [0, 0, 0, 0, 2],
        "grad_norm": [3, None, 0, 4, math.nan],
        "update_ratio": [0.1] * 5,
    }
    lines.append(attempt.parameters, *({"step": step, **values} for step in (1, 2, 3)))

    async def script(user):
        await user.after("3", "1 not finite · 1 near overflow · 1 dead")
        await listed(user, "broken", "huge", "dead", "fine", "frozen")
        await user.press("s", "s")
        await listed(user, "fine", "frozen", "broken", "huge", "dead")
        await user.after("down", "Frozen, or not recorded")
        await user.press("v")
        await listed(user, "dead", "huge", "broken", "frozen", "fine")
        await user.clicks("grad norm")
        await listed(user, "broken", "huge", "fine", "dead", "frozen")
        await user.press("slash", *"1*E", "enter")
        await listed(user, "huge", "dead")
        await user.after("escape 4 m", "layer 0 at step 3: 3")
        await user.after("down left", "layer 1 at step 2: 4")
        await user.after("down right c", "layer 2 at step 3: not finite", "××", "its median")
        await user.after("g up", "by kind", "frozen at step 3: not recorded")
        await user.clicks("huge", right=10)
        await user.sees("huge at step 1: 4")

    drive(script, attempt, size=(100, 30))


async def listed(user, *names):
    def shown():
        words = user.screen.partition("╰")[0].split()
        return [word.rpartition(".")[2] for word in words if "h." in word]

    await user.until(lambda: shown() == [*names])


def test_samples_logs_and_settings(tmp_path):
    attempt = busy_run(tmp_path)
    rollout = [{"prompt": "p", "answer": "tried", "reward": 0.75}]
    lines.append(attempt.samples, {"step": 301, "kind": "rollout", "samples": rollout})
    attempt.log(0).write_text("a Needle\n" + "".join(f"line {n}\n" for n in range(5000)) + "1%\r100%\n")
    attempt.node_log(0).write_text("from the supervisor\n")

    async def script(user):
        await user.after("5", "0.75 p tried", "beside their completions at step 50")
        await user.after("left left", "from step 250 back", but="300: one")
        await user.after("right", "300: one", but="tried")
        await user.after("escape", "tried")
        await user.after("f", "300: one", but="tried")
        await user.after("7", "line 4999", "100%", but=" 1%")
        await user.after("slash n e e d enter", "a Needle", "1 line found", but="line 4999")
        await user.after("escape", "line 4999")
        await user.after("right", "node-0.log", "from the supervisor")
        await user.after("8 slash l r enter", "train.lr 2e-5", '"stage": 2', but="seed")

    drive(script, attempt, size=(140, 30))


@pytest.mark.parametrize(("size", "columns"), [((80, 24), 2), ((160, 50), 4)])
def test_a_group_stands_side_by_side_with_the_best_first(tmp_path, size, columns):
    attempt = busy_run(tmp_path)
    call = {"function": {"name": "add", "arguments": {"a": "[b]"}}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "\x1b7"}]
    group = [
        {"answer": f"try{n}", "reward": n, "rewards": {"exact": n, "odd": None}, "advantage": n - 1.5}
        for n in range(4)
    ]
    group[3]["turns"] = turns
    group[0] |= {"cut": True, "limit": "turns", "masked": True}
    samples = [{"prompt": "asked", "answer": "try0", "reward": 0, "group": group}]
    lines.append(attempt.samples, {"step": 301, "kind": "rollout", "samples": samples})

    async def script(user):
        await user.after(
            "5", "asked", "exact 3 · odd -", '→ add(a="[b]")', "← \\x1b7", "left out of the loss"
        )
        await user.sees("cut short at the limit of")
        top = user.line("reward 3 advantage +1.5")
        assert re.findall(r"reward (\d)", top) == ["3", "2", "1", "0"][:columns]

    drive(script, attempt, size=size)


def test_the_list_overlays_runs_and_starts_them(tmp_path, monkeypatch):
    for name, lr, loss in [("slow", 1e-5, 3.25), ("fast", 1e-3, 1.75)]:
        attempt = live_run(tmp_path, name, changes={"train.lr": lr})
        add_steps(attempt, [5.0, loss])
        Outcome("stopped").write(attempt.outcome)
    live_run(tmp_path, "damaged").job.write_text("{")
    echo = "import sys, json; sys.exit(json.dumps([word.rpartition('/')[2] for word in sys.argv[1:]]))"
    monkeypatch.setattr(launching, "COMMAND", [sys.executable, "-c", echo])

    async def script(user):
        await user.sees("2 runs", "job.json: damaged")
        live_run(tmp_path, "late")
        await user.sees("3 runs · 1 live")
        await user.after("home R", "late is starting. F forks it")
        await user.after("s slash s t o p enter", "name↑", but="○ starting")
        await user.after(
            "home space space enter", "fast ■ stopped 2 1.75 0.001", "slow ■ stopped 2 3.25 1e-5"
        )
        await user.after("n home", "▸ slow ■ stopped 1 5", "━ fast ■ stopped 1 5")
        await user.after("8", "1 differ", "train.lr 0.001 1e-5", but="seed")
        await user.after("d", "seed 0 0")
        await user.after("r end R enter", "it failed", json.dumps(["--resume", "slow"]))
        await user.after("escape F backspace enter", "cannot name a run")
        await user.after("x tab apostrophe enter", "No closing quotation")
        await user.after("a space b apostrophe enter", json.dumps(["--resume", "slow", "--name", "x", "a b"]))
        await user.after("escape N enter", "Start a run: it failed", "[]")

    drive(script, folder=tmp_path / "runs")


@pytest.mark.parametrize(
    ("has_warnings", "printed", "is_stage", "is_shown"),
    [
        (True, "Careful, 3 rows were cut", False, True),
        (False, "warning: only in the text", False, False),
        (False, "Stage b will follow", True, True),
    ],
)
def test_the_runs_folder_decides_whether_a_start_shows_its_messages(
    tmp_path, monkeypatch, has_warnings, printed, is_stage, is_shown
):
    attempt = live_run(tmp_path)
    replace(Job.read(attempt), has_warnings=has_warnings).write(attempt)
    if is_stage:
        attempt.run.stage_file.write_text('"a"')
    report = json.dumps({"path": str(attempt.run.path)})
    train = f"import sys; print({report!r}); print({printed!r}, file=sys.stderr)"
    monkeypatch.setattr(launching, "COMMAND", [sys.executable, "-c", train])

    async def script(user):
        await user.after("N enter", "a has started.")
        if is_shown:
            await user.sees("what wb train said", printed)
            await user.press("escape")
        await user.sees("Waiting for the first step", "overview", but="what wb train said")

    drive(script, folder=tmp_path / "runs")


def test_a_list_of_only_unreadable_runs_does_not_say_that_there_are_none(tmp_path):
    live_run(tmp_path).job.write_text("")
    drive(lambda user: user.sees("No run here can be read", but="No runs yet"), folder=tmp_path / "runs")
