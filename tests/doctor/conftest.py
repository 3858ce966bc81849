import json

import pytest

from tests.cli import call
from tests.projects import write_project


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_project(tmp_path_factory.mktemp("doctor"))


@pytest.fixture
def doctor(monkeypatch, capsys, root):
    """`wb doctor --json` in this process. Keyword arguments are settings, with `__` for a dot."""

    def run(*arguments, expect=0, cwd=root, **settings):
        assignments = [f"--set={key.replace('__', '.')}={value}" for key, value in settings.items()]
        capsys.readouterr()
        code, out, err = call(monkeypatch, capsys, cwd, "doctor", *arguments, *assignments, "--json")
        assert code == expect, err or json.loads(out)["findings"]
        return err if expect == 2 else json.loads(out, parse_constant=pytest.fail)

    return run
