"""Wires the commands together and prints their errors."""

import sys
from importlib import import_module
from typing import Any

import typer
from typer.core import TyperGroup

from workbench.errors import WorkbenchError

# Each is a module beside this one with a Typer named `app`, imported only when it is called.
COMMANDS = {
    "init": "Scaffold a project that trains as it stands.",
    "config": "Read and edit wb.yaml, and render DeepSpeed's JSON.",
    "data": "Show what the model will see.",
    "train": "Train, under a live dashboard.",
    "watch": "Open the dashboard on a run, live or finished.",
    "runs": "List, report and stop runs.",
    "inspect": "Tabulate the tensors of a checkpoint, model or run.",
}


class LazyGroup(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args and args[0] in COMMANDS:
            typer_app = import_module(f"workbench.commands.{args[0]}").app
            self.commands[args[0]] = typer.main.get_command(typer_app)
        return super().resolve_command(ctx, args)


def command_app(**settings: Any) -> typer.Typer:
    # Plain help: Rich's takes longer to import than all else that --help needs.
    return typer.Typer(
        rich_markup_mode=None, pretty_exceptions_enable=False, add_completion=False, **settings
    )


app = command_app(
    cls=LazyGroup,
    no_args_is_help=True,
    help="A terminal workbench for training language models on DeepSpeed.\n\nStart with: wb init my-project",
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name, summary in COMMANDS.items():
    app.command(name, help=summary)(lambda: None)


def main() -> None:
    try:
        app(prog_name="wb")
    except (WorkbenchError, OSError) as error:
        from workbench.commands.output import print_error

        if isinstance(error, OSError):
            error = WorkbenchError(error.strerror or str(error), where=error.filename or "")
        print_error(error)
        sys.exit(error.exit_code)
