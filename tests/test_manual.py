import re

import pytest

import workbench
from workbench.commands.app import COMMANDS
from workbench.commands.completion import candidates


@pytest.fixture
def interface(pytestconfig):
    return (pytestconfig.rootpath / "docs/interface.md").read_text()


def test_the_manual_lists_every_command_with_its_flags(interface):
    listed = {
        command.strip(): set(re.findall(r"--[a-z-]+", flags))
        for commands, flags in re.findall(r"^\| (`wb .*?) \|(.*)\|$", interface, re.MULTILINE)
        for command in re.findall(r"`(wb [a-z -]+)", commands)
    }
    groups = {name: candidates(f"wb {name} ") for name in ("config", "data", "runs")}
    commands = [f"wb {name} {part}".strip() for name in COMMANDS for part in groups.get(name, [""])]
    assert listed == {command: set(candidates(f"{command} --")) - {"--help"} for command in commands}


def test_the_manual_lists_every_public_name(interface):
    assert sorted(re.findall(r"^\| `(\w+)\(", interface, re.MULTILINE)) == sorted(workbench.__all__)
