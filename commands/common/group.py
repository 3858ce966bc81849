"""The Typer set-up that all commands share: plain help, one form of error, and a quick start.

Typer converts every value but a `bool` with pydantic, whose import takes longer than Typer's own. The classes
here avoid that import where there is nothing to convert.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, get_type_hints

import typer
from typer.core import TyperCommand, TyperGroup

from workbench.errors import WorkbenchError

# Typer does not export Click's UsageError, and its versions keep that class in different modules.
_UsageError: Any = typer.BadParameter.__base__


_OTHER_NAMES_FOR_NPROC = {
    "--gpus", "--num-gpus", "--world-size", "--ranks", "--nproc-per-node", "--num-processes",
}  # fmt: skip
"""What DeepSpeed's launcher, torchrun, accelerate and `wb config` also call it."""


def _is_another_name_for_nproc(error: Any) -> bool:
    typed = getattr(error, "option_name", "").replace("_", "-")
    if typed not in _OTHER_NAMES_FOR_NPROC or not error.ctx:
        return False
    return any("--nproc" in parameter.opts for parameter in error.ctx.command.params)


@contextmanager
def _converting_usage_errors(ctx: Any) -> Iterator[None]:
    """Re-raise Typer's usage errors as `WorkbenchError`, so that one printer shows every error."""
    try:
        yield
    except _UsageError as error:
        if _is_another_name_for_nproc(error):
            fix = "The number of ranks is --nproc N."
        elif error.ctx:
            path = error.ctx.command_path
            usage = " ".join([path, *error.ctx.command.collect_usage_pieces(error.ctx)])
            fix = f"The usage is `{usage}`. See `{path} --help`."
        else:  # a flag that lacks its value is reported without a context
            words = [ctx.command_path, ctx.invoked_subcommand, "--help"]
            fix = f"See `{' '.join(filter(None, words))}`."
        raise WorkbenchError(error.format_message(), fix=fix) from None


def _off_by_default(help_option: Any) -> Any:
    """Give --help the default False. Typer leaves it None, which it would convert with pydantic."""
    if help_option is not None:
        help_option.default = False
    return help_option


class CommandGroup(TyperGroup):
    """A group of commands whose usage errors, its commands' included, are raised as `WorkbenchError`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not args and self.no_args_is_help:
            # Typer would raise the help page as a usage error, and it would be printed as one.
            typer.echo(ctx.get_help(), err=True)
            raise typer.Exit(2)
        with _converting_usage_errors(ctx):
            return super().parse_args(ctx, args)

    def get_help_option(self, ctx: Any) -> Any:
        return _off_by_default(super().get_help_option(ctx))

    def invoke(self, ctx: Any) -> Any:
        with _converting_usage_errors(ctx):
            return super().invoke(ctx)


class QuickCommand(TyperCommand):
    """A command that takes text and whole numbers without pydantic, for when nothing else would import it.

    Any other value, and one that is missing or malformed, still goes to Typer. The parameters must have no
    callback and no range, since those would be skipped.
    """

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        hints = get_type_hints(self.callback)
        parameter: Any
        for parameter in self.params:
            hint = hints[parameter.name]
            parameter.process_value = partial(self._convert, parameter, hint, parameter.process_value)

    @staticmethod
    def _convert(parameter: Any, hint: Any, convert_with_typer: Any, ctx: Any, value: Any) -> Any:
        if value is None and not parameter.required:
            return None
        if isinstance(value, str | list) and hint in (str, str | None, list[str] | None):
            return value
        # `Any` stands for a whole number or a word, as in --step.
        if isinstance(value, str) and hint in (int | None, Any) and value.isdecimal():
            return int(value)
        return convert_with_typer(ctx, value)

    def get_help_option(self, ctx: Any) -> Any:
        return _off_by_default(super().get_help_option(ctx))


def command_app(cls: type[CommandGroup] = CommandGroup, **settings: Any) -> typer.Typer:
    """Make the Typer app of a command, or of a group of subcommands. `settings` go to `Typer`."""
    return typer.Typer(
        cls=cls,
        rich_markup_mode=None,  # Rich's help takes longer to import than all else that --help needs
        pretty_exceptions_enable=False,
        add_completion=False,  # see `wb completion`
        context_settings={"help_option_names": ["-h", "--help"]},
        **settings,
    )
