"""Helpers that call `wb` as a user does."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

COMMAND = [sys.executable, "-m", "workbench"]


def wb(*arguments, cwd, expect=0, env=None, **options):
    """Run `wb` in a new process, and check that it exits with `expect` and prints no traceback."""
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | (env or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=900,
        **options,
    )
    assert result.returncode == expect, result.stdout + result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


def wb_json(*arguments, **options):
    """Run `wb ... --json`, and parse its output as strict JSON."""
    return json.loads(wb(*arguments, "--json", **options).stdout, parse_constant=pytest.fail)


def shared_data(name):
    """Return the path of a file in the folder WB_TEST_DATA, or skip the test if that is not set."""
    if not os.environ.get("WB_TEST_DATA"):
        pytest.skip("WB_TEST_DATA is not set")
    return Path(os.environ["WB_TEST_DATA"]).resolve() / name


def call(monkeypatch, capsys, folder, *arguments):
    """Run `wb` in this process, which is quicker. Return the exit status, stdout and stderr."""
    # Some commands hide torch from transformers unless it is imported already, and later tests need it.
    import torch  # noqa: F401

    from workbench.commands.app import main

    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", ["wb", *map(str, arguments)])
    with pytest.raises(SystemExit) as exit_:
        main()
    return exit_.value.code, *capsys.readouterr()
