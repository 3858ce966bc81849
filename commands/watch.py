from typing import Annotated

import typer

from workbench.commands import follow
from workbench.commands.group import command_app
from workbench.commands.output import out
from workbench.config.project import runs_folder
from workbench.runs.layout import find_run
from workbench.runs.reader import RunReader

app = command_app()


@app.command()
def watch(
    runs: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN]...", help="Names or folders. Default: latest.")
    ] = None,
) -> None:
    """Open the dashboard on runs, live or finished. With no terminal, print lines until they end.

    Example: wb watch sft-1
    """
    readers = [RunReader(find_run(name, runs_folder())) for name in runs or ["latest"]]
    if follow.has_terminal():
        from workbench.tui.dashboard import Dashboard

        Dashboard(readers).run()
        return
    for reader in readers:
        follow.print_lines(reader, out)
        follow.print_report(reader, out)
    if any(reader.outcome.error for reader in readers):
        raise typer.Exit(1)
