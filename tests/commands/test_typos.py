"""What a newcomer types either works or says what to type."""

import json
import re

import pytest

from tests.cli import call
from tests.folders import add_steps, live_run
from workbench.commands.common import output
from workbench.commands.common.options import model_named
from workbench.runs.outcome import Outcome


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Calls wb in a project with the finished runs a and b."""
    root = tmp_path / "project"
    root.mkdir()
    (root / "wb.yaml").write_text("model: tiny\n")
    for name, loss in (("a", 1.25), ("b", 2.5)):
        attempt = live_run(root, name=name)
        add_steps(attempt, [loss])
        Outcome("finished").write(attempt.outcome)
        attempt.run.model.mkdir()
    monkeypatch.chdir(root)
    return lambda line, folder="project": call(monkeypatch, capsys, tmp_path / folder, *line.split())


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("resume a", "wb train --resume RUN"),
        ("help status", "wb runs list"),
        ("trian", "Did you mean 'train'?"),
        ("runs lsit", "Did you mean 'list'?"),
        ("--verison", "--version"),
        ("runs stop", "wb runs stop --help"),
        ("inspect", "PATH|RUN|MODEL"),
        ("inspect a --step x", "--step"),
        ("inspect a --step", "wb inspect --help"),
        ("inspect a --jso", "--json"),
        ("inspect a --state mastre", "Did you mean master?"),
        ("train --lr 1e-3", "--set train.lr=VALUE"),
        ("train --batch-size=4", "--set train.batch_size=VALUE"),
        ("train --lora-rank 8", "--set lora.rank=VALUE"),
        ("train --gpus 2", "--nproc N"),
        ("eval a --num_gpus=2", "--nproc N"),
        ("train --detatch", "--detach"),
        ("config set train.lr", "KEY VALUE"),
        ("doctor tiny --model tiny", "given twice"),
        ("init ../other --model run:aa", "Did you mean a?"),
    ],
)
def test_a_typo_gets_advice_from_the_one_error_printer(run, line, advice):
    code, _, err = run(line)
    assert (code, advice in err) == (2, True), err
    assert err.startswith("error: ")


@pytest.mark.parametrize("group", ["", "config", "data", "runs"])
def test_a_group_alone_prints_its_help(run, group):
    assert run(group) == (2, "", run(f"{group} -h")[1])


def test_wb_alone_opens_the_dashboard_in_a_project_on_a_terminal(run, monkeypatch):
    report = run("watch")

    monkeypatch.setattr(output, "has_terminal", lambda: True)
    assert run("") == report
    assert run("", ".")[2].startswith("Usage: wb ")


def test_help_and_version(run):
    assert run("help runs stop") == run("runs stop --help")
    assert re.fullmatch(r"wb \d+\.\d+\.\d+\n", run("--version")[1])
    assert not any(line.endswith("...") for line in run("help")[1].splitlines()[1:])


def test_config_set_takes_the_form_of_the_flag(run):
    assert run("config set data.train=a=b.csv")[0] == 0
    assert run("config get data.train")[1] == "a=b.csv\n"


@pytest.mark.parametrize("model", ["run:a", "runs/a", "runs/a/model"])
def test_a_new_project_starts_from_a_run_of_this_one(run, model):
    assert run(f"init ../other --recipe dpo --model {model}")[0] == 0
    assert run("config get model", "other")[1] == "../project/runs/a/model\n"


def test_a_runs_name_never_replaces_a_hub_model(run, capsys):
    assert model_named("a") == "a"
    assert "run:a" in capsys.readouterr().err


def test_runs_are_found_and_compared(run):
    assert json.loads(run("runs show --json")[1])["name"] == "b"
    assert "no wb.yaml" in run("runs list", ".")[2]
    *lines, _, total = run("watch a b")[1].splitlines()
    assert total.startswith("2 runs, ")
    table = [line.split()[:4:3] for line in lines[-3:]]
    assert table == [["name", "loss"], ["a", "1.25"], ["b", "2.5"]]
