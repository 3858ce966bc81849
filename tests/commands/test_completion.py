import subprocess
import sys
from importlib import import_module

import pytest
import typer

from tests.cli import call
from workbench.commands.app import COMMANDS
from workbench.commands.completion import SCRIPTS, candidates


@pytest.fixture
def root(tmp_path, monkeypatch):
    (tmp_path / "wb.yaml").write_text("stages: {first: {}, second: {}}")
    for name in ("alpha", "beta", "a $(b)"):
        (tmp_path / "runs" / name).mkdir(parents=True)
        (tmp_path / "runs" / name / "run.json").write_text('{"format": 1, "created": 0}')
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("wb tr", "train"), ("wb runs se", "set-lr"), ("wb runs stop ", "alpha beta latest"),
        ("wb runs set-lr alpha ", ""), ("wb train --res", "--resume"), ("wb train --resume b", "beta"),
        ("wb train --set dpo.b", "dpo.beta="), ("wb config get lora.ra", "lora.rank"),
        ("wb train --stage s", "second"), ("wb train --dtype b", "bf16"), ("wb chat run:a", "run:alpha"),
        ("wb watch alpha b", "beta"), ("wb inspect --json --step 3 a", "alpha"),
        ("wb inspect a --di", "--diff"), ("wb train --data ", ""),
        ("wb export alpha ", ""), ("wb nothing ", ""),
        ("wb chat al", "alpha"), ("wb chat ru", ""), ("wb train --model ", "tiny run:alpha run:beta"),
        ("wb inspect a --diff t", "tiny"), ("wb inspect a --state m", "master"),
        ("wb completion ", "bash zsh"), ("wb train --resume=b", "--resume=beta"),
        ("wb train --set data.train=", ""), ("wb init --recipe dp", "dpo"),
        ("wb --v", "--version"), ("wb resume ", ""), ("wb runs nothing ", ""), ("wb completion --", "--help"),
        ("wb inspect a --cast=b", "--cast=bf16"), ("wb inspect a ", ""),
    ],
)  # fmt: skip
def test_what_is_offered(root, line, expected):
    assert candidates(line) == expected.split()


@pytest.mark.parametrize(("shell", "printed"), [("bash", "alpha\n"), ("zsh", "run:alpha\n")])
def test_the_call_that_installed_scripts_make(root, monkeypatch, capsys, shell, printed):
    assert call(monkeypatch, capsys, root, "completion", shell, "--line", "wb chat run:a") == (0, printed, "")


@pytest.mark.parametrize("line", ["wb chat run:al", "wb train --resume=al"])
def test_bash_completes_a_run_after_a_sign(root, line):
    script = f"""wb() {{ "$PYTHON" -m workbench "$@"; }}; PYTHON=$1; {SCRIPTS["bash"]}
        COMP_LINE="{line}"; COMP_POINT={len(line)}; _wb wb; echo "${{COMPREPLY[@]}}" """
    assert subprocess.check_output(["bash", "-c", script, "bash", sys.executable], text=True) == "alpha\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_an_example_in_its_help(root, monkeypatch, capsys, name):
    app = import_module(f"workbench.commands.{name}").app
    group = getattr(typer.main.get_command(app), "commands", {})
    for words in [[name], *([name, subcommand] for subcommand in group)]:
        text = call(monkeypatch, capsys, root, *words, "--help")[1]
        assert ("Example" in text, "[[" in text) == (True, False), words
