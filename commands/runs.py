import csv
import sys
import time
from typing import Annotated

from typer import Option

from workbench.commands import follow, options
from workbench.commands.group import command_app
from workbench.commands.output import err, out, print_findings, print_json
from workbench.config.project import runs_folder
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.runs.layout import find_run, list_runs
from workbench.runs.reader import RunReader
from workbench.views.runs import listing

app = command_app(name="runs", no_args_is_help=True, help="List, report and stop runs.")

_CSV_COLUMNS = ["step", "loss", "lr", "grad_norm", "tokens", "seconds", "skipped"]


@app.command("list")
def list_(as_json: options.Json = False) -> None:
    """List the project's runs, oldest first.

    Example: wb runs list --json
    """
    readers = []
    for run in list_runs(runs_folder()):
        try:
            readers.append(RunReader(run))
        except WorkbenchError as error:
            print_findings([Finding("warning", error.where, f"{error.message}. {error.fix}")])
    if as_json:
        print_json([reader.summary() for reader in readers])
    elif readers:
        out.print(listing(readers, out.width))
    else:
        err.print("No runs here yet. `wb train` starts one.")


@app.command()
def show(run: options.Run, as_json: options.Json = False, as_csv: options.Csv = False) -> None:
    """Report a run. --json and --csv give every step's metrics.

    Example: wb runs show latest --csv
    """
    if as_json and as_csv:
        raise WorkbenchError("--json and --csv exclude each other", fix="Give one of them.")
    reader = RunReader(find_run(run, runs_folder()))
    if as_json:
        print_json(reader.report())
    elif as_csv:
        numeric = (
            key for entry in reader.metrics for key, value in entry.items() if not isinstance(value, dict)
        )
        columns = list(dict.fromkeys([*_CSV_COLUMNS, *numeric]))
        writer = csv.DictWriter(sys.stdout, columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(reader.metrics)
    else:
        follow.print_report(reader, out)


@app.command()
def stop(
    run: options.Run, now: Annotated[bool, Option("--now", help="End it at once, without saving.")] = False
) -> None:
    """Save a live run after its current step, and end it. Returns once it has ended.

    Example: wb runs stop sft-1
    """
    reader = RunReader(find_run(run, runs_folder()))
    if not reader.is_live:
        raise WorkbenchError(f"it is {reader.status}, so there is nothing to stop", where=reader.run.name)
    reader.attempt.request("kill" if now else "stop").touch()
    warned = now
    with err.status("Waiting for the step to end and be saved"):
        while reader.is_live:
            time.sleep(follow.POLL_SECONDS)
            reader.poll()
            if reader.status == "stalled" and not warned:
                saved = max(reader.run.checkpoints(), default=0)
                message = f"stalled, so this may not end. --now would, and lose the steps after {saved}"
                print_findings([Finding("warning", reader.run.name, message)])
                warned = True
    follow.print_report(reader, out)
    if reader.outcome.error:
        sys.exit(1)
