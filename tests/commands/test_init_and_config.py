import json
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli import COMMAND, call
from tests.folders import add_steps, live_run
from tests.projects import project_at
from workbench.data.tool_schemas import tool_schemas
from workbench.runs.outcome import Outcome


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    return lambda *arguments, folder=".": call(monkeypatch, capsys, tmp_path / folder, *arguments)


@pytest.mark.parametrize("recipe", ["sft", "pretrain"])
def test_a_scaffold_has_data_that_its_recipe_accepts(run, tmp_path, recipe):
    code, out, _ = run("init", "my project", "--recipe", recipe, "--model", "tiny", "--dtype", "Float16")
    assert code == 0
    assert "cd 'my project' && wb train" in out
    assert "runs/" in (tmp_path / "my project/.gitignore").read_text()
    settings = json.loads(run("config", "show", "--json", folder="my project/data")[1])
    assert (settings["objective"], settings["dtype"]) == (recipe, "fp16")
    stats = json.loads(run("data", "stats", "--json", folder="my project")[1])
    assert stats["examples"] > 50
    assert stats["dropped"] == stats["truncated"] == 0


@pytest.mark.parametrize("model", ["tiny", "owner/real"])
def test_the_extract_recipe_scores_json_on_rows_that_it_does_not_train_on(run, model):
    assert run("init", "--recipe", "extract", "--model", model)[0] == 0
    assert run("config", "get", "eval.best_by")[1] == "json\n"
    stats = json.loads(run("data", "stats", "--json", "--model", "tiny")[1])
    assert [stats[key] for key in ("train_examples", "eval_examples", "overlap")] == [450, 50, 0]


@pytest.mark.parametrize("model", ["tiny", "owner/real"])
@pytest.mark.parametrize("recipe", ["dpo", "rlhf", "grpo"])
def test_a_post_training_recipe_has_valid_settings_and_enough_examples(run, recipe, model):
    assert run("init", "--recipe", recipe.upper(), "--model", model)[0] == 0
    stages = json.loads(run("config", "get", "stages")[1])
    assert list(stages) == (["sft", "reward", "ppo"] if recipe == "rlhf" else [])
    for stage in stages or [None]:
        flags = ["--stage", stage] * bool(stage)
        assert run("config", "get", "objective", *flags)[1] == f"{stage or recipe}\n"
        code, out, err = run("data", "stats", "--json", "--model", "tiny", *flags)
        assert (code, "warning" in err, json.loads(out)["train_examples"] > 100) == (0, False, True)


def test_the_tools_recipe_demonstrates_the_very_tool_that_it_offers_on_other_prompts(run):
    assert run("init", "--recipe", "tools", "--model", "tiny")[0] == 0
    shown, asked = (
        [json.loads(line) for line in Path(f"data/{name}.jsonl").read_text().splitlines()]
        for name in ("demonstrations", "prompts")
    )
    assert shown[0]["tools"] == tool_schemas(project_at(Path.cwd(), {"objective": "grpo"}))
    assert not {row["messages"][0]["content"] for row in shown} & {row["prompt"] for row in asked}
    code, out, err = run("data", "preview", "--stage", "grpo")
    assert (code, "warning" in err, "find: Find a cargo." in out) == (0, False, True)


@pytest.mark.parametrize(
    ("row", "flags", "objective", "reward"),
    [
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, [], "dpo", None),
        ({"prompt": "q", "completion": "a"}, [], "sft", None),
        ({"text": "a"}, [], "pretrain", None),
        ({"prompt": "q", "reference": "Oslo"}, [], "grpo", "exact"),
        ({"question": "q", "answer": "2 + 2\n#### 1,004"}, ["--recipe", "grpo"], "grpo", "number"),
        ({"prompt": "q"}, [], "grpo", "rewards.py:reward"),
    ],
)
def test_init_suits_the_recipe_and_the_reward_to_the_data(run, tmp_path, row, flags, objective, reward):
    (tmp_path / "own.json").write_text(json.dumps([row] * 3))
    code, _, err = run("init", "--data", "own.json", *flags)
    settings = json.loads(run("config", "show", "--json")[1])
    rewards = [each["check"] or each["function"] for each in settings["grpo"]["rewards"]]
    assert (code, "warning" in err, settings["objective"], rewards) == (
        0,
        False,
        objective,
        [reward] * bool(reward),
    )
    assert (tmp_path / "rewards.py").exists() == (reward == "rewards.py:reward")


def test_init_warns_of_data_that_the_recipe_cannot_use(run, tmp_path):
    (tmp_path / "own.jsonl").write_text('{"prompt": "q", "completion": "a"}')
    assert (
        "holds conversations, which rlhf cannot" in run("init", "--recipe", "rlhf", "--data", "own.jsonl")[2]
    )


def test_init_imports_a_deepspeed_config(run, tmp_path):
    zero = {"stage": 3, "reduce_bucket_size": 1000}
    config = {"train_batch_size": 32, "fp16": {"enabled": True}, "zero_optimization": zero}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    assert run("init", "p", "--recipe", "rlhf", "--model", "tiny", "--from-deepspeed", "ds.json")[0] == 0
    rendered = json.loads(run("config", "render", "--stage", "reward", folder="p")[1])
    assert (rendered["train_batch_size"], rendered["fp16"]["enabled"]) == (32, True)
    assert zero.items() <= rendered["zero_optimization"].items()
    assert run("init", "q", "--dtype", "bf16", "--from-deepspeed", "ds.json")[0] == 0
    assert run("config", "get", "dtype", folder="q")[1] == "bf16\n"
    assert (run("init", "r", "--from-deepspeed", "absent.json")[0], (tmp_path / "r").exists()) == (2, False)


def test_init_does_not_send_unreadable_data_to_training(run, tmp_path):
    (tmp_path / "own.csv").write_text("Ticket,Team\na,b\n")
    assert run("init", "--data", "own.csv")[1].endswith("and then: wb data preview\n")


def test_init_never_overwrites(run, tmp_path):
    (tmp_path / ".gitignore").write_text("mine")
    assert run("init")[0] == 0
    before = (tmp_path / "wb.yaml").read_text()
    code, _, err = run("init", "--model", "tiny")
    assert (code, "never overwritten" in err) == (2, True)
    assert ((tmp_path / ".gitignore").read_text(), (tmp_path / "wb.yaml").read_text()) == ("mine", before)


@pytest.mark.parametrize("name", ["own.jsonl", "a: {{ b }} #c.txt", "007", "null"])
def test_init_points_at_the_users_file(run, tmp_path, name):
    (tmp_path / name).touch()
    assert run("init", "p", "--data", name)[0] == 0
    assert run("config", "get", "data.train", folder="p")[1] == f"../{name}\n"
    assert run("config", "get", "objective", folder="p")[1] == ("pretrain\n" if "txt" in name else "sft\n")


@pytest.mark.parametrize("flags", [("--data", "absent.json"), ("--dtype", "fp8"), ("--recipe", "stf")])
def test_a_bad_flag_writes_nothing(run, tmp_path, flags):
    code, _, err = run("init", "p", *flags)
    assert (code, flags[0] in err, list(tmp_path.iterdir())) == (2, True, [])


def test_init_asks_in_a_terminal_until_the_answer_is_right(run, tmp_path):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"pretrain\ntiny\nbf61\nbf16\n\n")
    subprocess.run([*COMMAND, "init"], cwd=tmp_path, stdin=terminal, stdout=terminal, check=True, timeout=60)
    settings = json.loads(run("config", "show", "--json")[1])
    assert (settings["objective"], settings["model"], settings["dtype"]) == ("pretrain", "tiny", "bf16")


def test_get_set_and_render(run):
    run("init")
    assert run("config", "set", "train.max_grad_norm", "0.5")[0] == 0
    assert run("config", "set", "train.max_grad_norm", "-1")[0] == 2
    assert run("config", "set", "deepspeed.overrides.gradient_clipping", "9")[0] == 2
    assert run("config", "get", "train.max_grad_norm")[1] == "0.5\n"
    assert "Did you mean train.lr?" in run("config", "get", "train.lrr")[2]
    config = json.loads(run("config", "render", "--dtype", "bf16", "--zero", "3")[1])
    assert (config["gradient_clipping"], config["zero_optimization"]["stage"]) == (0.5, 3)


def test_set_refuses_a_new_conflict_in_a_file_that_has_another(run, tmp_path):
    (tmp_path / "wb.yaml").write_text(
        "deepspeed: {overrides: {gradient_clipping: 1, optimizer: {params: {weight_decay: 0.5}}}}\n"
    )
    assert run("config", "set", "train.max_grad_norm", "2")[0] == 2
    code, _, err = run("config", "set", "seed", "2")
    assert (code, "still wrong" in err) == (0, True)
    assert run("config", "set", "train.weight_decay", "0.5") == (0, "train.weight_decay = 0.5\n", "")


@pytest.mark.parametrize("key", ["train.betas", "deepspeed.overrides.optimizer.params.betas"])
def test_adams_betas_reach_deepspeed(run, key):
    run("init")
    assert run("config", "set", key, "[0.9, 0.95]")[0] == 0
    assert json.loads(run("config", "render")[1])["optimizer"]["params"]["betas"] == [0.9, 0.95]


def test_users_text_stays_text_in_errors(run, tmp_path):
    (tmp_path / "wb.yaml").write_text('"[/b]\\e[2J": 1\n')
    assert r"[/b]\x1b[2J" in run("config", "show")[2]


@pytest.mark.parametrize(
    "arguments",
    ["--help", "config render", "config show", "inspect tiny", "watch a", "runs list", "train --help"],
)
def test_light_commands_import_no_torch(run, tmp_path, arguments):
    run("init")
    attempt = live_run(tmp_path)
    add_steps(attempt, [1.0])
    Outcome("finished").write(attempt.outcome)
    script = (
        "import atexit, sys, workbench.commands.app as app\n"
        "if 'watch' in sys.argv: import workbench.tui.dashboard\n"
        "atexit.register(lambda: print({'torch', 'transformers', 'deepspeed'} & set(sys.modules)))\n"
        "app.main()"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, *arguments.split()], cwd=tmp_path, capture_output=True
    )
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, b"set()")


def test_tokenizing_imports_no_torch_and_gives_the_same_tokens(run, tmp_path):
    run("init", "--model", "tiny")
    script = "import atexit, sys, workbench.commands.app as app\n"
    script += (
        "atexit.register(lambda: print('torch' in sys.modules, 'transformers' in sys.modules))\napp.main()"
    )
    arguments = ["data", "preview", "--json"]
    result = subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, capture_output=True)
    *without, imported = result.stdout.decode().splitlines()
    assert imported == "False True"
    shutil.rmtree(tmp_path / ".wb")
    assert json.loads("".join(without)) == json.loads(run(*arguments)[1])
