"""Shell completion. The commands are separate apps, so Typer's own cannot see them all."""

from contextlib import suppress
from importlib import import_module
from typing import Annotated, Any, Literal

import typer

from workbench.commands.app import COMMANDS
from workbench.commands.common.group import command_app
from workbench.config.explain import leaf_keys
from workbench.config.project import load
from workbench.config.root import runs_folder
from workbench.dtypes import DTYPES
from workbench.errors import WorkbenchError
from workbench.runs.create import RUN_NAME
from workbench.runs.layout import list_runs

app = command_app()

# Where wb offers nothing, each shell completes file names.
SCRIPTS = {
    "bash": """_wb() {
  mapfile -t COMPREPLY < <("$1" completion bash --line "${COMP_LINE:0:COMP_POINT}" 2>/dev/null)
  if [[ ${COMPREPLY[0]} == *= ]]; then compopt -o nospace; fi
}
complete -o default -F _wb wb workbench""",
    "zsh": """_wb() {
  local -a found=(${(f)"$($words[1] completion zsh --line "${words[1,CURRENT]}" 2>/dev/null)"})
  if (( $#found )); then compadd -- ${found:#*=}; compadd -S '' -- ${(M)found:#*=}; else _files; fi
}
compdef _wb wb workbench""",
}


def _values(kind: str, typed: str) -> list[str]:
    """What can stand for a metavar."""
    if kind in ("KEY", "KEY=VALUE"):
        return [key + "=" * (kind != "KEY") for key in leaf_keys()]
    if kind.islower():
        return kind.split("|")
    if kind == "D":
        return [*DTYPES, "auto"]
    if kind == "S":
        with suppress(WorkbenchError):
            return list(load().settings.stages)
    # The shell inserts a name as it is, so one that wb would not have made is left out.
    runs = [run.name for run in list_runs(runs_folder()) if RUN_NAME.fullmatch(run.name)]
    found = [*runs, "latest"] if "RUN" in kind else []
    if "MODEL" in kind:  # where a bare name will do, `run:` would only hide the folder runs/
        found += ["tiny", *(f"run:{name}" for name in runs if "RUN" not in kind or typed.startswith("run:"))]
    return found


def _parameters(name: str, words: list[str]) -> tuple[list[str], dict[str, str | None], list[str], list[str]]:
    """The subcommands to choose from, the flags' and the arguments' metavars, and the words left."""
    module = import_module(f"workbench.commands.{name}")
    if name == "inspect":
        actions = module.parser(name)._actions
        flags = {x: None if a.nargs == 0 else a.metavar or "" for a in actions for x in a.option_strings}
        return [], flags, [action.metavar for action in actions if not action.option_strings], words
    command: Any = typer.main.get_command(module.app)
    if subcommands := getattr(command, "commands", None):
        if not words or words[0] not in subcommands:
            return list(subcommands), {}, [], words
        command, words = subcommands[words[0]], words[1:]
    options = [x for x in command.params if x.param_type_name == "option" and not x.hidden]
    flags = {flag: None if x.is_flag else x.metavar or "" for x in options for flag in x.opts}
    arguments = [x for x in command.params if x.param_type_name == "argument"]
    return [], flags, [x.metavar or "" for x in arguments for _ in range(1 if x.nargs == 1 else 99)], words


def candidates(line: str) -> list[str]:
    *words, typed = [*line.split()[1:], *([""] if line.endswith(" ") else [])] or [""]
    found = list(COMMANDS) if not words else []
    if words and words[0] in COMMANDS:
        found, flags, arguments, words = _parameters(words[0], words[1:])
        pairs = zip(["", *words], words, strict=False)
        given = sum(not word.startswith("-") and flags.get(before) is None for before, word in pairs)
        flag, equals, value = typed.partition("=")
        if words and (kind := flags.get(words[-1])) is not None:
            found = _values(kind, typed)
        elif equals and (kind := flags.get(flag)):
            found = [f"{flag}={word}" for word in _values(kind, value)]
        elif typed.startswith("-"):
            found = [word for word in flags if word.startswith("--")]
        elif given < len(arguments):
            found = _values(arguments[given], typed)
    # After KEY= comes a value, which may be a file.
    return [word for word in found if word.startswith(typed) and not (word == typed and word.endswith("="))]


@app.command()
def completion(
    shell: Annotated[Literal["bash", "zsh"], typer.Argument(metavar="bash|zsh", help="Your shell.")],
    line: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Print the script that completes commands, flags, runs and keys.

    Example: eval "$(wb completion bash)"
    """
    if line is None:
        print(SCRIPTS[shell])
        return
    # bash replaces only what follows the word's last : or =.
    kept = max(map(line.rpartition(" ")[2].rfind, ":=")) + 1 if shell == "bash" else 0
    for word in candidates(line):
        print(word[kept:])
