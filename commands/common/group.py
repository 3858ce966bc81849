"""What the commands' Typer apps have in common."""

from typing import Any

from typer import Typer


def command_app(**settings: Any) -> Typer:
    return Typer(
        rich_markup_mode=None,  # Rich's help takes longer to import than all else that --help needs
        pretty_exceptions_enable=False,
        add_completion=False,
        context_settings={"help_option_names": ["-h", "--help"]},
        **settings,
    )
