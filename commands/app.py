"""The entry point of `wb`: one Typer group that imports a command's module only when it is called."""

import sys
from importlib import import_module
from io import TextIOWrapper
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from workbench.commands.common.group import CommandGroup, command_app
from workbench.errors import WorkbenchError

STEPS = {
    "Prepare": {
        "init": "Create a project that is ready to train.",
        "data": "Show what the model will see.",
        "config": "Edit and check settings, plan memory, render DeepSpeed's JSON.",
        "doctor": "Tell which dtypes are safe for this model, data and machine.",
    },
    "Train": {
        "train": "Train or resume, under a live dashboard.",
        "sweep": "Find the best of a grid of settings, by successive halving.",
        "watch": "Open the dashboard on a run, or compare several.",
        "runs": "List, report, steer and prune runs.",
    },
    "Judge": {
        "eval": "Score a model and show its wrong cases, or compare several.",
        "blame": "Find the rows that taught a response, or that look mislabelled.",
        "inspect": "Tabulate the tensors of a checkpoint, model or run.",
    },
    "Use": {
        "chat": "Talk to a model, prompted as it was trained.",
        "predict": "Write a model's completion of each row of a file.",
        "export": "Write a Hugging Face folder, or a GGUF for llama.cpp and Ollama.",
    },
    "Shell": {"completion": "Print the script for shell completion."},
}
"""The sections of `wb --help`, in the order in which people work, with each command's line."""

COMMANDS = {name: summary for commands in STEPS.values() for name, summary in commands.items()}
"""Each command's summary. A command is a module beside this one, with a Typer named `app`."""

SUGGESTIONS = {
    "check": "wb config check",
    "compare": "wb eval RUN RUN",
    "list": "wb runs list",
    "plan": "wb config plan",
    "preview": "wb data preview",
    "resume": "wb train --resume RUN",
    "status": "wb runs list",
    "stop": "wb runs stop RUN",
}
"""Words that people try as commands, each with what to type instead."""


class LazyGroup(CommandGroup):
    """The group of all commands, which imports only the one that is called.

    It holds a stand-in for each command, with only a name and a summary. That is enough for `wb --help`, for
    spelling suggestions and for completing a command's name.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        for name, summary in COMMANDS.items():
            self.add_command(TyperCommand(name, help=summary))

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, COMMANDS))  # so that the summaries of all sections line up
        for step, commands in STEPS.items():
            with formatter.section(step):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in commands.items()])

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Read `wb help X` as `wb X --help`, and `wb` alone as `wb watch` where a dashboard can open."""
        if args[:1] == ["help"]:
            args = [*args[1:], "--help"]
        elif not args and _can_open_dashboard():
            args = ["watch"]
        return super().parse_args(ctx, args)

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        """Import the command that the first argument names, and return it in place of its stand-in."""
        name = args[0]
        if name in COMMANDS:
            module = import_module(f"workbench.commands.{name}")
            return name, typer.main.get_command(module.app), args[1:]
        if name in SUGGESTIONS and not ctx.resilient_parsing:  # shell completion parses resiliently
            raise WorkbenchError(f"there is no command {name}", fix=f"Use `{SUGGESTIONS[name]}`.")
        return super().resolve_command(ctx, args)


def _can_open_dashboard() -> bool:
    from workbench.commands.common.output import has_terminal
    from workbench.config.root import find_root

    return has_terminal() and find_root() is not None


app = command_app(cls=LazyGroup, no_args_is_help=True)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"wb {version('wb-workbench')}")
        raise typer.Exit


@app.callback()
def wb(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit."),
    ] = False,
) -> None:
    """A terminal workbench for training language models on DeepSpeed.

    Start with `wb init my-project`. `wb COMMAND --help` has an example of each command.
    """


def main() -> None:
    """Run the command line. Bad input ends here, as a short message and a non-zero exit status.

    Typer itself exits with 130 on Ctrl-C, and quietly with 1 when the reader of a pipe has gone.
    """
    if isinstance(sys.stdout, TextIOWrapper):  # a login node's locale may be ASCII
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="wb")
    except (WorkbenchError, OSError) as error:
        from workbench.commands.common.output import print_error  # `wb --help` does without Rich

        if isinstance(error, OSError):
            error = WorkbenchError(error.strerror or str(error), where=error.filename or "")
        print_error(error)
        sys.exit(error.exit_code)
