"""`wb runs`: list runs, report one, steer or stop a live one, and prune or delete those that have ended."""

import csv
import sys
import time
from typing import Annotated

from typer import Argument, Option

from workbench.commands.app import COMMANDS
from workbench.commands.common import follow, options
from workbench.commands.common.group import command_app
from workbench.commands.common.output import err, out, print_findings, print_json
from workbench.config.root import find_root, runs_folder
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.runs import requests
from workbench.runs.layout import find_run, list_runs
from workbench.runs.outcome import resume_advice
from workbench.runs.outline import RunOutline
from workbench.runs.reader import RunReader
from workbench.runs.removal import leftovers
from workbench.views.run_table import listing
from workbench.views.text import literal, number

app = command_app(
    name="runs", no_args_is_help=True, help=f"{COMMANDS['runs']}\n\nExample: wb runs show latest"
)

_FIRST_CSV_COLUMNS = ["step", "loss", "lr", "grad_norm", "tokens", "seconds", "skipped"]
"""These come first in every CSV. The run's other metrics follow."""


@app.command("list")
def list_(as_json: options.Json = False) -> None:
    """List the project's runs, oldest first, with best scores, sizes and the settings that differ.

    Example: wb runs list --json
    """
    folder = runs_folder()
    for path, name in leftovers(folder).items():
        fix = f"`wb runs delete {name}` finishes that." if not (folder / name).exists() else "Delete it."
        print_findings(
            [Finding("warning", str(path), f"left by a deletion of {name} that was cut short", fix)]
        )
    runs = list_runs(folder)
    readers = []
    for run in runs:
        try:
            readers.append(RunOutline(run))
        except WorkbenchError as error:
            print_findings([Finding.at("warning", error.place, f"{error.message}. {error.fix}")])
        except OSError as error:
            print_findings([Finding("warning", str(error.filename), str(error.strerror))])
    if as_json:
        print_json([reader.summary() for reader in readers])
    elif readers:
        out.print(listing(readers, out.width))
    elif runs:
        err.print(literal(f"No run here can be read: {', '.join(run.name for run in runs)}."))
    elif find_root():
        err.print("No runs here yet. `wb train` starts one.")
    else:
        err.print("No runs here, and no wb.yaml. Change to a project's folder, or make one with `wb init`.")


def _print_csv(reader: RunReader) -> None:
    columns = dict.fromkeys(_FIRST_CSV_COLUMNS)
    for entry in reader.metrics:
        for name, value in entry.items():
            if not isinstance(value, dict):  # a breakdown, such as `phases`, does not fit into a cell
                columns[name] = None
    writer = csv.DictWriter(sys.stdout, list(columns), extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows(reader.metrics)


@app.command()
def show(run: options.Run = "latest", as_json: options.Json = False, as_csv: options.Csv = False) -> None:
    """Report a run. --json and --csv give every step's metrics.

    Example: wb runs show latest --csv
    """
    if as_json and as_csv:
        raise WorkbenchError("--json and --csv exclude each other", fix="Give one of them.")
    reader = RunReader(find_run(run, runs_folder()))
    if as_json:
        print_json(reader.report())
    elif as_csv:
        _print_csv(reader)
    else:
        follow.print_report(reader, out)


def _live_run(run: str, verb: str) -> RunReader:
    """Open a run that must be live. `verb` says what was to be done to it, for the error."""
    reader = RunReader(find_run(run, runs_folder()))
    if not reader.is_live:
        can_resume = reader.status != "finished" and not reader.is_external
        raise WorkbenchError(
            f"it is {reader.status}, so there is nothing to {verb}",
            where=reader.run.name,
            fix=resume_advice(reader.run) if can_resume else "",
        )
    return reader


def _steer(reader: RunReader, action: str, value: float | None = None) -> int:
    """Send a request and wait until the run has served it. Return the step after which it did."""
    attempt = reader.attempt
    name = reader.run.name
    request_id = requests.send(attempt, action, value)
    has_warned = False
    with err.status("Waiting for the step to end"):
        while (served := reader.served(request_id)) is None:
            # A request is addressed to one attempt, so it lapses if the run is resumed.
            if not reader.is_live or reader.attempt != attempt:
                ending = "was resumed" if reader.is_live else f"is {reader.status}"
                message = f"it ended before it came to `{action}`, and {ending}"
                raise WorkbenchError(message, where=name, fix=reader.outcome.explanation or "", exit_code=1)
            if reader.status == "stalled" and not has_warned:
                message = "stalled, so this may not end. After Ctrl-C the request still stands"
                print_findings([Finding("warning", name, message)])
                has_warned = True
            time.sleep(follow.POLL_SECONDS)
            reader.poll()
    return int(served["step"])


@app.command()
def save(run: options.Run) -> None:
    """Save a checkpoint of a live run after its current step. Returns once it is saved.

    Example: wb runs save latest
    """
    reader = _live_run(run, "save")
    step = _steer(reader, "save")
    out.print(literal(f"{reader.run.name}: saved step {step}"))


@app.command("eval")
def evaluate(run: options.Run) -> None:
    """Evaluate a live run after its current step, and print the result.

    Example: wb runs eval latest
    """
    reader = _live_run(run, "evaluate")
    step = _steer(reader, "eval")
    results = (
        f"{key} {number(value)}"
        for key, value in reader.entry_at(step).items()
        if key.startswith("eval_") and not isinstance(value, dict)
    )
    out.print(literal(f"{reader.run.name}: at step {step}, {', '.join(results)}"), soft_wrap=True)


@app.command("set-lr", context_settings={"ignore_unknown_options": True})  # so that -1 is a wrong VALUE
def set_lr(
    run: options.Run, value: Annotated[float, Argument(metavar="VALUE", help="Such as 1e-5.")]
) -> None:
    """Set a live run's learning rate for its next step. The schedule falls from there, with no more warm-up.

    Example: wb runs set-lr latest 1e-5
    """
    reader = _live_run(run, "change")
    step = _steer(reader, "set-lr", value)
    out.print(literal(f"{reader.run.name}: the learning rate is {value:g} at step {step + 1}"))


@app.command()
def stop(
    run: options.Run, now: Annotated[bool, Option("--now", help="End it at once, without saving.")] = False
) -> None:
    """Save a live run after its current step, and end it. Returns once it has ended.

    Example: wb runs stop first
    """
    reader = _live_run(run, "stop")
    reader.attempt.request("kill" if now else "stop").touch()
    has_warned = False
    with err.status("Waiting for the step to end and be saved"):
        while reader.is_live:
            time.sleep(follow.POLL_SECONDS)
            reader.poll()
            if reader.status == "stalled" and not now and not has_warned:
                saved = max(reader.run.checkpoints(), default=0)
                message = f"stalled, so this may not end. --now would, and lose the steps after {saved}"
                print_findings([Finding("warning", reader.run.name, message)])
                has_warned = True
    follow.print_report(reader, out)
    if reader.outcome.error:
        sys.exit(1)


_Runs = Annotated[
    list[str], Argument(metavar="RUN...", help="Names of runs, paths of their folders, or latest.")
]
_Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask first.")]


@app.command()
def prune(
    runs: Annotated[
        list[str] | None,
        Argument(metavar="RUN", help="Names of runs, paths of their folders, or latest."),
    ] = None,
    cache: Annotated[bool, Option("--cache", help="Also clear the token caches that no run uses.")] = False,
    yes: _Yes = False,
    as_json: options.Json = False,
) -> None:
    """Drop the optimizer state of runs that have ended. They can no longer be resumed or forked.

    Each keeps its final model or else its newest weights, its best step's weights, and all its records.

    Example: wb runs prune first second
    """
    from workbench.commands import freeing  # what it imports would slow down `wb runs list`

    freeing.prune(runs or [], cache, yes, as_json)


@app.command()
def delete(runs: _Runs, yes: _Yes = False, as_json: options.Json = False) -> None:
    """Delete runs that have ended, with their models and records.

    Example: wb runs delete first second
    """
    from workbench.commands import freeing

    freeing.delete(runs, yes, as_json)
