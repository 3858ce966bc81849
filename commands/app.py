"""Finds the command, and prints its errors."""

import os
import sys
from importlib import import_module
from io import TextIOWrapper

from workbench.errors import WorkbenchError

# Each is a module beside this one with a callable named `app`, imported only when it is called.
COMMANDS = {
    "init": "Scaffold a project that trains as it stands.",
    "config": "Edit and check wb.yaml, plan memory, and render DeepSpeed's JSON.",
    "data": "Show what the model will see.",
    "doctor": "Tell which dtypes are safe for this model, data and machine.",
    "train": "Train or resume, under a live dashboard.",
    "watch": "Open the dashboard on runs, live or finished, or on their list.",
    "runs": "List, report and steer runs.",
    "inspect": "Tabulate the tensors of a checkpoint, model or run.",
    "eval": "Measure the loss or preference accuracy of a model or run.",
    "chat": "Talk to a model, prompted as it was trained.",
    "export": "Turn a run or checkpoint into a Hugging Face folder.",
    "completion": "Print the script for shell completion.",
}
SUMMARY = "A terminal workbench for training language models on DeepSpeed.\n\nStart with: wb init my-project"


def _has_dashboard() -> bool:
    from workbench.commands.follow import has_terminal
    from workbench.config.root import find_root

    return has_terminal() and find_root() is not None


def _dispatch(arguments: list[str]) -> None:
    if not arguments and _has_dashboard():
        arguments = ["watch"]
    if arguments and arguments[0] in COMMANDS:
        name, *rest = arguments
        import_module(f"workbench.commands.{name}").app(rest, prog_name=f"wb {name}")
        return
    from workbench.commands.group import command_app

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
        from workbench.commands.output import print_error

        if isinstance(error, OSError):
            error = WorkbenchError(error.strerror or str(error), where=error.filename or "")
        print_error(error)
        sys.exit(error.exit_code)
