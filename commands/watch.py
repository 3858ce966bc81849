"""`wb watch`: open the dashboard, or follow runs in plain lines where there is no terminal."""

import gc
from pathlib import Path
from typing import Annotated

import typer

from workbench.commands.common import follow
from workbench.commands.common.group import command_app
from workbench.commands.common.output import has_terminal, out
from workbench.config.root import find_root, runs_folder
from workbench.runs.layout import Run, find_run, lookup_run
from workbench.runs.reader import RunReader
from workbench.runs.sweeps import TrialRecord, sweep_runs
from workbench.views.run_table import listing

app = command_app()


def _runs_meant(name: str, folder: Path) -> list[Run]:
    """Return the run of this name, or else the trials of the sweep of this name."""
    if run := lookup_run(name, folder):
        return [run]
    return sweep_runs(folder.resolve(), name) or [find_run(name, folder)]


def _has_failed(reader: RunReader) -> bool:
    # A trial that diverged and was dropped is part of a sweep that went well.
    trial = TrialRecord.read(reader.run)
    return bool(reader.outcome.error) and not (trial and trial.dropped)


@app.command()
def watch(
    runs: Annotated[
        list[str] | None,
        typer.Argument(metavar="RUN", help="Names, folders, latest or a sweep. Several are overlaid."),
    ] = None,
) -> None:
    """Open the dashboard on runs, live or finished; with none named, on the list of runs.

    With no terminal, print lines until the runs, or the latest one, have ended; then tabulate several.

    Example: wb watch first second
    """
    folder = runs_folder()
    shows_list = has_terminal() and not runs and (folder.is_dir() or find_root())
    names = [] if shows_list else runs or ["latest"]
    found = [run for name in names for run in _runs_meant(name, folder)]
    sweep = names[0] if len(names) == 1 and not lookup_run(names[0], folder) else None
    # Loading a long run makes millions of objects that all stay alive. The garbage collector would spend a
    # third of the time looking through them, so it is paused, and then told to leave them alone.
    gc.disable()
    readers = [RunReader(run) for run in dict.fromkeys(found)]
    if has_terminal():
        from workbench.tui.dashboard import Dashboard  # Textual is slow to import

        dashboard = Dashboard(readers, folder=folder if shows_list else None, sweep=sweep)
        gc.freeze()
        gc.enable()
        dashboard.run()
        raise typer.Exit(dashboard.return_code or 0)
    gc.enable()
    for reader in readers:
        follow.print_lines(reader, out)
        follow.print_report(reader, out)
    if len(readers) > 1:
        out.print()
        out.print(listing(readers, out.width))
    if any(_has_failed(reader) if sweep else reader.outcome.error for reader in readers):
        raise typer.Exit(1)
