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
        ("wb train --set dpo.b", "dpo.beta="), ("wb config get lora.r", "lora.rank"),
        ("wb train --stage s", "second"), ("wb train --dtype b", "bf16"), ("wb chat run:a", "run:alpha"),
        ("wb watch alpha b", "beta"), ("wb inspect --json --step 3 a", "alpha"),
        ("wb inspect a --di", "--diff"), ("wb train --data ", ""),
        ("wb export alpha ", ""), ("wb nothing ", ""),
    ],
)  # fmt: skip
def test_what_is_offered(root, line, expected):
    assert candidates(line) == expected.split()


def test_bash_completes_a_run_after_the_colon(root):
    script = f"""wb() {{ "$PYTHON" -m workbench "$@"; }}; PYTHON=$1; {SCRIPTS["bash"]}
        COMP_LINE="wb chat run:al"; COMP_POINT=14; _wb wb; echo "${{COMPREPLY[@]}}" """
    assert subprocess.check_output(["bash", "-c", script, "bash", sys.executable], text=True) == "alpha\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_an_example_in_its_help(root, monkeypatch, capsys, name):
    app = import_module(f"workbench.commands.{name}").app
    group = getattr(typer.main.get_command(app), "commands", {}) if isinstance(app, typer.Typer) else {}
    for words in [[name, subcommand] for subcommand in group] or [[name]]:
        assert "example" in call(monkeypatch, capsys, root, *words, "--help")[1].lower(), words
