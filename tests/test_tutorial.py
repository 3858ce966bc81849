"""The tutorial's commands, taken from its page and run by a shell."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli import wb_json

TUTORIAL = Path(__file__).parents[1] / "docs/tutorial.md"
SMALL_SIZE = {
    "wb data preview": "wb config set data.eval_fraction 0.008\nwb data preview",  # four held-out rows
    "train.steps 20": "train.steps 8",  # after four, two completions of the last prompt are still tied
    "1e-4,1e-3,1e-2": "1e-4,1e-3",
    "lr-3 lr-2": "lr-1 lr-2",
}


LAST_STEP = "### Run it in llama.cpp"
HAS_LLAMA_CPP = bool(shutil.which("llama-cli"))


def commands_of(part, in_llama_cpp=False):
    """Each part's last step is apart from the rest, since it needs llama.cpp."""
    [text] = [text for text in TUTORIAL.read_text().split("\n## ") if text.startswith(part)]
    return "".join(re.findall(r"```sh\n(.*?)```", text.split(LAST_STEP)[in_llama_cpp], re.DOTALL))


def run_in_shell(commands, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", commands],
        cwd=folder,
        env=os.environ | {"PATH": path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.real
def test_a_task_goes_from_its_baseline_through_a_sweep_to_its_wrong_cases(tmp_path):
    commands = commands_of("A task with a right answer")
    for full, small in SMALL_SIZE.items():
        assert commands.count(full) == 1
        commands = commands.replace(full, small)
    done = run_in_shell(commands, tmp_path)
    project = tmp_path / "orders"
    assert "Best: lr-2 (train.lr=0.001)" in done.stdout

    # The comparison, which loads each model anew, scores what training scored.
    winner = wb_json("runs", "show", "lr-2", cwd=project)
    rows = read_rows(project / "rows.jsonl")
    assert len(rows) == 3 * 4
    for model_rows, in_training in [(rows[:4], winner["baseline"]), (rows[-4:], winner["best"])]:
        for metric in ("json", "json_fields"):
            mean = sum(row["scores"][metric] for row in model_rows) / 4
            assert mean == pytest.approx(in_training[f"eval_{metric}"])
    assert winner["best"]["eval_json_fields"] > winner["baseline"]["eval_json_fields"]
    wrong = [row for row in rows[:4] if not row["scores"]["json"]]
    assert any(f"{row['file']}:{row['line']}" in done.stdout for row in wrong)

    [answer] = read_rows(project / "answers.jsonl")
    assert json.loads(answer["completion"])["name"] == "Noor"
    assert (tmp_path / "order-model/model.safetensors").is_file()

    if HAS_LLAMA_CPP:
        done = run_in_shell(commands_of("A task with a right answer", in_llama_cpp=True), tmp_path)
        assert "On 4 held-out rows, in llama.cpp" in done.stdout
        assert answer["completion"].strip() in done.stdout.split("> Noor would like")[1]


@pytest.mark.slow
def test_a_spreadsheet_becomes_a_model_despite_a_kill(tmp_path):
    done = run_in_shell(commands_of("Your own data"), tmp_path)
    assert "killed by SIGKILL" in done.stderr
    assert "▶ resumed" in done.stdout
    first = wb_json("runs", "show", "first", cwd=tmp_path / "lesson")
    assert [entry["step"] for entry in first["metrics"]] == list(range(1, first["steps"] + 1))
    assert first["metrics"][-1]["loss"] < first["metrics"][0]["loss"] / 4
    assert wb_json("runs", "show", "aligned", cwd=tmp_path / "preferences")["objective"] == "dpo"
    assert (tmp_path / "my-model/model.safetensors").is_file()
    assert re.fullmatch(r"\d+ weeks are \d+ days\.", done.stdout.splitlines()[-1])

    if HAS_LLAMA_CPP:
        done = run_in_shell(commands_of("Your own data", in_llama_cpp=True), tmp_path / "preferences")
        assert "Checked in llama.cpp" in done.stdout
        assert re.search(r"\d+ weeks are \d+ days\.", done.stdout.split("> How many days")[1])
