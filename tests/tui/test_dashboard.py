"""The dashboard as a whole, on folders in states that training does not reach on demand."""

import math
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from tests.folders import add_steps, busy_run, live_run, resumed
from tests.tui.driving import drive
from workbench.runs import lines, requests
from workbench.runs.job import Job
from workbench.runs.layout import Run
from workbench.runs.outcome import Outcome

ODD, SPELT = "[/red]\x1b[2J", r"[/red]\x1b[2J"


def add_parameters(attempt, name="ln.weight", nonfinite=0):
    lines.append(attempt.parameters, {"name": [name], "shape": [[768]], "dtype": ["bfloat16"]})
    statistics = {"mean": [0.125], "std": [0.375], "min": [-2.5], "max": [4.5], "nonfinite": [nonfinite]}
    lines.append(attempt.parameters, {"step": 2, **statistics})


def test_it_follows_a_run_from_empty_to_failed_and_resumed(tmp_path):
    attempt = live_run(tmp_path)

    async def script(user):
        await user.sees("starting", "fp16 (emulated)", "Waiting for the first step")
        await user.after("2 3 4 5 6 7 8 9 1 s enter left plus x home", "Waiting for the first step")
        add_steps(attempt, [5.5, 4.25])
        lines.append(attempt.records, {"kind": "eval", "step": 2, "eval_loss": 4.75})
        add_parameters(attempt)
        attempt.log(0).write_text("hello from the worker\n")
        await user.sees("running", "step 2/100", "left", "4.25", "4.75", "0.0001", "loss scale", "200")
        await user.sees("ln.weight", "bfloat16", "0.125", "0.375", "hello from the worker")
        add_steps(attempt, [math.nan, math.inf, 3e38], first=3)
        with attempt.records.open("a") as file:
            file.write('{"kind": "step", "step": 6, "lo')
        await user.sees("× not finite", "1 skipped", "step 5/100")
        Outcome("failed", "the loss is not finite", "Mend it.").write(attempt.outcome)
        await user.sees("The run failed: the loss is not finite. `wb doctor run:a`", "Mend it.")
        add_steps(resumed(attempt, 2), [4.0], first=3)
        await user.sees("running", "step 3/100", "▶ resumed", but="not finite")

    drive(script, attempt, size=(140, 40))


def test_odd_text_resizing_and_a_deleted_folder(tmp_path):
    attempt = live_run(tmp_path, model="[bold]m", changes={"data.train": ODD})
    add_steps(attempt, [2.0] * 500, **{ODD: [1.0] * 500})
    add_parameters(attempt, ODD, nonfinite=7)
    attempt.log(0).write_bytes(b"[link=x]\x1b]0;title\x07 \xff\n")
    lines.append(
        attempt.samples, {"step": 1, "kind": "fixed", "samples": [{"prompt": ODD, "answer": "[b]\n字"}]}
    )
    lines.append(
        attempt.rows, {"step": 500, "index": [0], "file": [ODD], "line": [1], "loss": [1], "tokens": [1]}
    )

    async def script(user):
        await user.sees("[bold]m")
        for keys in ("up", "3", "4", "5", "8", "1 enter"):
            await user.after(keys, SPELT if keys != "4" else "not finite")
        await user.after("escape 7", r"[link=x]\x1b]0;title\x07")
        await user.pilot.resize_terminal(12, 6)
        await user.press(*"123456789")
        await user.pilot.resize_terminal(100, 30)
        shutil.rmtree(attempt.run.path)
        await user.after("3", "lost", "1 not finite")
        await user.after("5 6 7 8 1 down", "its folder was deleted", "loss by step")

    drive(script, attempt)


def test_keys_are_safe_in_a_view_that_has_not_been_drawn(tmp_path):
    """As when they are typed ahead. Here the screen is too low to draw it."""

    async def script(user):
        await user.press("5", "left", "right")
        await user.pilot.resize_terminal(80, 24)
        await user.sees("step 50 fixed prompts")

    drive(script, busy_run(tmp_path, done=50), size=(80, 6))


def test_a_gpu_that_offers_no_name_and_a_run_that_cannot_be_read_hide_nothing_else(tmp_path):
    attempt = live_run(tmp_path)
    reading = {"time": 1, "cpu": 5, "memory_used": 1, "memory_total": 2}
    lines.append(attempt.system(0), reading | {"gpus": [{"index": 0, "power": 310}]})
    (tmp_path / "runs/unreadable/run.json").mkdir(parents=True)

    async def script(user):
        await user.after("6", "GPU 0 310 W")
        await user.after("r", "1 run · 1 live · 1 unreadable", "unreadable/run.json")

    drive(script, attempt)


def test_a_run_of_format_1_says_what_it_lacks():
    attempt = Run(Path(__file__).parents[1] / "runs/format-1/runs/stored").attempts()[0]

    async def script(user):
        await user.sees("finished", "5.264")
        await user.after("enter", "rows were not recorded")
        await user.after("escape 3", "21 tensors", "embed_tokens", but="grad norm │")
        await user.after("4", "std by layer and step")
        await user.after("5", "No samples were recorded")
        await user.after("6", "Nothing is recorded")
        await user.after("8 right", '"fp16"')

    drive(script, attempt)


def test_another_trainers_run_has_gaps_and_no_known_end(tmp_path):
    attempt = live_run(tmp_path)
    settings, refusals = {"objective": "external", "model": "Net"}, {"set-lr": "its scheduler decides"}
    replace(Job.read(attempt), settings=settings, plan={}, steps=0, refusals=refusals).write(attempt)
    lines.append(
        attempt.records, *({"kind": "step", "step": n, "loss": 90 / n, "bleu": n} for n in (10, 20, 30))
    )
    lines.append(attempt.records, {"kind": "eval", "step": 35, "eval_loss": 2.5})

    async def script(user):
        await user.sees("Net · external", "step 35 S save E eval X stop", "eval loss 3 2.5")
        await user.after("x x down down", "bleu by step")
        await user.after("L", "its scheduler decides")
        await user.after("enter", "Another trainer wrote this run")
        await user.after("escape 2 3 6 8", "objective external")
        await user.after("r F", "only that can continue it")

    drive(script, attempt)


def test_requests_are_confirmed_only_once_the_run_has_served_them(tmp_path):
    attempt = live_run(tmp_path)
    add_steps(attempt, [3.0, 2.0])

    async def script(user):
        await user.after("S L a enter", "'a' is not a number")
        await user.after("backspace minus 1 enter", "is not a learning rate")
        await user.after(
            "backspace backspace 1 e minus 5 enter", "asked to save, change the learning rate…", but="saved"
        )
        lines.append(
            attempt.records, *({"kind": "request", "step": 2, **each} for each in requests.take(attempt))
        )
        await user.sees("a: saved at step 2.", "a: lr set to 1e-5 at step 2.", "▲ request", but="asked to")
        await user.after("E X escape X s", "stopping")
        await user.after("X", "End it unsaved")
        await user.press("s")
        assert attempt.request("kill").exists()
        Outcome("stopped").write(attempt.outcome)
        await user.sees("it ended before it could evaluate", "a: stopped at step 2.")
        await user.after("S", "nothing to steer")

    drive(script, attempt)


def test_a_live_run_of_an_older_wb_refuses_requests_and_the_dashboard_stays(tmp_path):
    attempt = live_run(tmp_path)
    job = Job.read(attempt)
    del job.settings["monitor"]
    job.write(attempt)

    async def script(user):
        await user.after("S", "an older wb started it")

    drive(script, attempt)


def test_help_theme_picture_and_command_palette(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    async def script(user):
        await user.after("question_mark", "Overview and curves", "Go to the largest spike")
        await user.after("escape a", "The loss spiked at step 180")
        await user.after("escape t p p", "wb-a-overview-2.svg")
        picture = (tmp_path / "wb-a-overview-1.svg").read_text()
        assert "spiked" in "".join(ElementTree.fromstring(picture).itertext())
        assert "#0072b2" in picture
        assert "#56b4e9" not in picture
        await user.after("ctrl+p s y s t", "View: system", but="View: log")
        await user.after("enter", "GPU use")
        await user.after("tab", "rank-0.log")
        await user.after("shift+tab", "GPU use")
        await user.clicks("layers")
        await user.sees("by layer and step")
        await user.clicks("statistic")
        await user.sees("grad norm by layer")

    drive(script, busy_run(tmp_path))


def test_quitting_asks_and_can_leave_the_run_alone(tmp_path):
    attempt = live_run(tmp_path)
    before = sorted(tmp_path.rglob("*"))

    async def script(user):
        await user.after("q", "Leave it running", "Save and stop")
        await user.press("escape", "ctrl+c", "l")
        await user.has_left()

    drive(script, attempt)
    assert sorted(tmp_path.rglob("*")) == before


def test_quitting_can_stop_the_run_and_waits_for_it(tmp_path):
    attempt = live_run(tmp_path)

    async def script(user):
        await user.after("q s", "stopping")
        assert attempt.request("stop").exists()
        Outcome("stopped").write(attempt.outcome)
        await user.has_left()

    drive(script, attempt)


def test_ctrl_c_goes_to_the_command_that_started_the_run_and_it_closes_with_the_run(tmp_path):
    attempt, presses = live_run(tmp_path), []

    async def script(user):
        await user.press("ctrl+c", "ctrl+c", "r")
        assert presses == [1, 1]
        Outcome("finished").write(attempt.outcome)
        await user.has_left()

    drive(script, attempt, interrupt=lambda: presses.append(1), exit_when_done=True)
