"""The dashboard on what DeepSpeed workers really wrote."""

import json
import random
import shutil

import pytest

from tests.cli import shared_data
from tests.projects import create, project_at, write_project
from tests.tui.driving import drive
from tests.worker.many import train_all
from tests.worker.post import case, create_all, write_post_training_project
from workbench.data.prepare import prepare
from workbench.models.locate import locate_model
from workbench.runs.layout import list_runs
from workbench.runs.reader import RunReader
from workbench.views.text import number


def plant_garbage(root, rows, answer_key, step, changes):
    """Into a row that this step will train on. Returns the run and that row's line."""
    path = root / changes["data.train"]

    def write():
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))

    write()
    project = project_at(root, changes)
    dataset = prepare(project, locate_model(project))
    line = dataset.train[dataset.batch(step)[1]].line
    rng, length = random.Random(0), len(rows[line - 1][answer_key]) // 2
    rows[line - 1][answer_key] = "GARBAGE" + "".join(chr(rng.randrange(0x400, 0x500)) for _ in range(length))
    write()
    return create(project, "garbage"), line


async def finds_garbage(user, step, place):
    await user.sees(f"The loss spiked at step {step}")
    await user.after("s enter", f"step {step}", "GARBAGE")
    assert f"{place} GARBAGE" in " ".join(user.line("▌").split())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = write_post_training_project(tmp_path_factory.mktemp("project"))
    rows = [{"prompt": f"q{n}", "completion": "the same old answer"} for n in range(130)]
    recorded = {"train__stats_every": 5, "deepspeed__overrides": {}}
    changes = case("sft", train__steps=30, train__lr=1e-2, data__train="plain.jsonl", **recorded)
    changes |= {"samples.every": 15, "samples.max_new_tokens": 4, "data.eval_fraction": 0.03}
    garbage, line = plant_garbage(root, rows, "completion", 24, changes)
    diverging = case("sft", "fp16", train__steps=30, train__lr=99, train__max_skipped_steps=2, **recorded)
    others = create_all(root, {"diverging": diverging, "grpo": case("grpo", **recorded)})
    return train_all([garbage, *others], root), line


def test_a_planted_row_is_found_from_its_spike_and_every_view_shows_the_run(trained):
    reader, line = trained[0]["garbage"], trained[1]

    async def script(user):
        await finds_garbage(user, 24, f"plain.jsonl:{line}")
        await user.after("down", "⟦the same old answer")
        await user.after("s space b right", "step 25", "↓tokens", but="GARBAGE")
        await user.after("escape 2", f"loss {number(reader.metrics[24]['loss'])}")
        first = reader.parameters()[1][0]
        await user.after("3", " ".join(number(first[key], 3) for key in ("grad_norm", "update_ratio")))
        await user.after("4", f"embed_tokens at step 30: {number(first['update_ratio'], 3)}")
        await user.after("5", "step 30 fixed prompts")
        await user.after("6", "forward", "backward", "optimizer")
        await user.after("8 right", "deepspeed.json of garbage", "train_batch_size")

    drive(script, reader.attempt)


def test_a_run_from_before_rows_were_recorded_still_shows_them(trained, tmp_path):
    reader, line = trained[0]["garbage"], trained[1]
    shutil.copytree(
        reader.run.path, tmp_path / "runs/old", ignore=shutil.ignore_patterns("rows.jsonl", "*.pt")
    )
    attempt = list_runs(tmp_path / "runs")[0].attempts()[0]
    drive(lambda user: user.after("s enter", f"plain.jsonl:{line} GARBAGE"), attempt)


def test_a_diverged_run_points_to_the_doctor_and_grpo_leads_with_its_reward(trained):
    grpo = trained[0]["grpo"]

    async def script(user):
        await user.sees("The run failed", "wb doctor run:diverging", "× not finite", "! skipped")
        await user.after("r", "3 runs")
        await user.after("home enter", "reward by step", "reward eval reward KL", number(grpo.last("reward")))
        await user.after("enter", "↑reward", "prompts.jsonl:")
        await user.after("escape 5", "completions trained on, with rewards")

    drive(script, trained[0]["diverging"].attempt)


@pytest.mark.real
def test_a_row_planted_in_real_data_is_found_with_the_keyboard(tmp_path):
    rows = [json.loads(line) for line in shared_data("gsm8k.jsonl").read_text().splitlines()[:300]]
    changes = {"data.train": "gsm8k.jsonl", "train.steps": 60, "data.eval_fraction": 0, "samples.every": 0}
    attempt, line = plant_garbage(write_project(tmp_path), rows, "answer", 47, changes)
    train_all([attempt], tmp_path)
    drive(lambda user: finds_garbage(user, 47, f"gsm8k.jsonl:{line}"), attempt)


@pytest.mark.slow
def test_a_run_is_started_steered_resumed_and_forked_from_the_list(tmp_path):
    write_project(tmp_path)

    async def script(user):
        await user.after("N", "Start a run")
        await user.press("a", "tab", *"--steps 99999", "enter")
        await user.sees("● running", seconds=600)
        await user.after(
            "S E L 1 e minus 4 enter", "a: saved at", "a: evaluated at", "a: lr set to 0.0001 at"
        )
        await user.after("6", "rank 0", "CPU use")
        await user.after("7 X s", "■ stopped", "training from step 1")
        await user.after("r R enter", "Resume a: checking")
        await user.sees("● running", "▶ resumed", "▲ request", seconds=600)
        await user.after("X s", "■ stopped")
        await user.press("r", "F", "enter")
        await user.sees("a-fork-1 has started", "▶ resumed", seconds=600)

    try:
        drive(script, folder=tmp_path / "runs", size=(100, 30))
    finally:
        for run in list_runs(tmp_path / "runs"):
            run.attempts()[-1].request("kill").touch()
    reader = RunReader(list_runs(tmp_path / "runs")[0])
    assert reader.attempt.number == 2
    assert reader.last("lr") == pytest.approx(1e-4, rel=0.01)
