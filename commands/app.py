"""Finds the command, and prints its errors."""

import os
import sys
from importlib import import_module
from io import TextIOWrapper

from workbench.errors import WorkbenchError

# Each is a module beside this one with a callable named `app`, imported only when it is called.
COMMANDS = {
    "init": "Scaffold a project that trains as it stands.",
    "config": "Edit and check settings, plan memory, render DeepSpeed's JSON.",
    "data": "Show what the model will see.",
    "doctor": "Tell which dtypes are safe for this model, data and machine.",
    "train": "Train or resume, under a live dashboard.",
    "watch": "Open the dashboard on a run, or compare several.",
    "runs": "List, report and steer runs.",
    "inspect": "Tabulate the tensors of a checkpoint, model or run.",
    "eval": "Measure the loss or preference accuracy of a model or run.",
    "chat": "Talk to a model, prompted as it was trained.",
    "export": "Turn a run or checkpoint into a Hugging Face folder.",
    "completion": "Print the script for shell completion.",
}
# Words that are tried as commands.
ELSEWHERE = {
    "check": "wb config check",
    "compare": "wb watch RUN RUN",
    "list": "wb runs list",
    "plan": "wb config plan",
    "preview": "wb data preview",
    "resume": "wb train --resume RUN",
    "status": "wb runs list",
    "stop": "wb runs stop RUN",
}
SUMMARY = """A terminal workbench for training language models on DeepSpeed.

Start with `wb init my-project`. `wb COMMAND --help` has an example of each command, and `wb --version` the
version."""


def _has_dashboard() -> bool:
    from workbench.commands.common.follow import has_terminal
    from workbench.config.root import find_root

    return has_terminal() and find_root() is not None


def _dispatch(arguments: list[str]) -> None:
    if not arguments and _has_dashboard():
        arguments = ["watch"]
    if arguments[:1] == ["help"]:
        arguments = [*arguments[1:], "--help"]
    name, *rest = arguments or [""]
    if name in ELSEWHERE:
        raise WorkbenchError(f"there is no command {name}", fix=f"Use `{ELSEWHERE[name]}`.")
    if name == "--version":
        from importlib.metadata import version

        print(f"wb {version('wb-workbench')}")
        sys.exit(0)
    if name in COMMANDS:
        import_module(f"workbench.commands.{name}").app(rest, prog_name=f"wb {name}")
        return
    from workbench.commands.common.group import command_app

    overview = command_app(no_args_is_help=True, help=SUMMARY)
    for name, summary in COMMANDS.items():
        overview.command(name, help=summary)(lambda: None)
    overview([argument for argument in arguments[:1] if argument != "--"], prog_name="wb")


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):  # a login node's locale may be ASCII
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _dispatch(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it exits
        sys.exit(1)
    except (WorkbenchError, OSError) as error:
        from workbench.commands.common.output import print_error

        if isinstance(error, OSError):
            error = WorkbenchError(error.strerror or str(error), where=error.filename or "")
        print_error(error)
        sys.exit(error.exit_code)
