"""`wb completion`: the scripts for bash and zsh, and the candidates that they ask for at each Tab.

Typer supplies the names of commands and flags. The scripts are our own, because Typer's cannot leave the
cursor right after `KEY=`, nor complete after the `:` of `run:NAME`, where bash splits words. People keep
copies of the scripts, so `wb completion SHELL --line TEXT` has to keep printing one candidate on each line.
"""

from typing import Annotated, Any, Literal

import typer
from typer.core import TyperGroup

from workbench.commands.app import app as root_app
from workbench.commands.common.group import command_app
from workbench.config.root import runs_folder
from workbench.dtypes import DTYPES
from workbench.errors import WorkbenchError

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


def _stage_names() -> list[str]:
    from workbench.config.project import load

    try:
        return list(load().settings.stages)
    except WorkbenchError:
        return []


def _runs_and_models(metavar: str, typed: str) -> list[str]:
    from workbench.runs.create import RUN_NAME
    from workbench.runs.layout import list_runs

    # The shell inserts a name unquoted, so a folder whose name wb would refuse for a run is left out.
    runs = [run.name for run in list_runs(runs_folder()) if RUN_NAME.fullmatch(run.name)]
    values = []
    if "RUN" in metavar:
        values += [*runs, "latest"]
    if "MODEL" in metavar:
        values.append("tiny")
        # The shell completes file names only if wb offers nothing. So where a run's bare name will do,
        # `run:NAME` is not offered until `run:` is typed, or `run` could not be completed to `runs/`.
        if "RUN" not in metavar or typed.startswith("run:"):
            values += [f"run:{name}" for name in runs]
    return values


def _values(parameter: Any, typed: str) -> list[str]:
    """List the values that a flag or an argument can take. Its metavar says which kind they are."""
    metavar = parameter.metavar or ""
    if metavar in ("KEY", "KEY=VALUE"):
        from workbench.config.explain import leaf_keys

        suffix = "" if metavar == "KEY" else "="
        return [key + suffix for key in leaf_keys()]
    if metavar.islower():  # the choices themselves, as in `bash|zsh`
        return metavar.split("|")
    if metavar == "D":  # --dtype
        return [*DTYPES, "auto"]
    if metavar == "S":  # --stage
        return _stage_names()
    return _runs_and_models(metavar, typed)


def _next_argument(command: Any, words: list[str], value_flags: dict[str, Any]) -> Any:
    """Return the positional parameter that the word after `words` would fill, or None."""
    filled = 0
    for previous, word in zip(["", *words], words, strict=False):
        if not word.startswith("-") and previous not in value_flags:
            filled += 1
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for position, argument in enumerate(arguments):
        takes_many = argument.nargs != 1
        if position == filled or takes_many:
            return argument
    return None


def _offers(words: list[str], typed: str) -> list[str]:
    """List what can follow `wb` and the finished `words`. `typed` is the word under the cursor."""
    command: Any = typer.main.get_command(root_app)
    ctx = typer.Context(command, resilient_parsing=True)
    while isinstance(command, TyperGroup) and words:
        _, command, words = command.resolve_command(ctx, words)
    if command is None:
        return []

    value_flags = {}
    for parameter in command.params:
        if parameter.param_type_name == "option" and not parameter.is_flag:
            value_flags.update(dict.fromkeys(parameter.opts, parameter))
    if words and words[-1] in value_flags:
        return _values(value_flags[words[-1]], typed)
    flag, equals, value = typed.partition("=")
    if equals and flag in value_flags:
        return [f"{flag}={offer}" for offer in _values(value_flags[flag], value)]
    if typed.startswith("-") or isinstance(command, TyperGroup):
        return [item.value for item in command.shell_complete(typer.Context(command), typed)]
    argument = _next_argument(command, words, value_flags)
    return _values(argument, typed) if argument else []


def candidates(line: str) -> list[str]:
    """List the words that can complete `line`, which is a command line up to the cursor."""
    words = line.split()[1:]
    typed = ""
    if words and not line.endswith(" "):
        typed = words.pop()
    matches = [offer for offer in _offers(words, typed) if offer.startswith(typed)]
    if typed.endswith("="):
        # After `KEY=` comes a value, which may be a file. Offering `KEY=` again would hide the files.
        return [match for match in matches if match != typed]
    return matches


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
    start = 0
    if shell == "bash":  # it replaces only what follows the word's last `:` or `=`
        typed = line.rpartition(" ")[2]
        start = max(typed.rfind(":"), typed.rfind("=")) + 1
    for candidate in candidates(line):
        print(candidate[start:])
