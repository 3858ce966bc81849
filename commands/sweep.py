"""`wb sweep`: train a grid of settings by successive halving, and report the best."""

import os
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

import typer
from filelock import FileLock, Timeout
from rich.console import Console
from rich.table import Table
from typer import Option

from workbench.commands.common import options
from workbench.commands.common.group import command_app
from workbench.commands.common.output import err, out, print_error, print_findings, print_json
from workbench.commands.common.progress import preparing_data
from workbench.errors import WorkbenchError
from workbench.hardware import detect
from workbench.launch.sweep.check import CheckedSweep, check_sweep, choose_name
from workbench.launch.sweep.gpus import gpu_ids
from workbench.launch.sweep.grid import Combination, describe_values, make_grid, value_text
from workbench.launch.sweep.runner import SweepRunner
from workbench.launch.sweep.state import OUTSCORED, Sweep, SweepTrial
from workbench.models.lazy_transformers import forgo_torch
from workbench.runs.reader import RunReader
from workbench.runs.requests import STOP_SIGNALS
from workbench.views.text import counted, inline, literal, number, printable, size_text

app = command_app()


def _say(line: str) -> None:
    """Print a line of progress, unless the terminal has gone."""
    try:
        print(printable(line), file=sys.stderr, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


@contextmanager
def _claimed(sweep: Sweep) -> Iterator[None]:
    """Hold the sweep's lock, after waiting for any other command that has it. A kill releases it."""
    sweep.folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(sweep.folder / "claim.lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        _say(f"Another command is training {sweep.name}, so this one waits for it. Ctrl-C leaves it running.")
        _say(f"`wb watch {sweep.name}` shows it, and `wb runs stop` on a live trial stops it.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _signals_reach(runner: SweepRunner) -> Iterator[set[int]]:
    """Stop the sweep on Ctrl-C and the like, but not when its terminal closes. Yield the signals seen."""
    seen: set[int] = set()

    def handle(received: int, _frame: object) -> None:
        if received == signal.SIGHUP:
            return
        runner.stop(at_once=received == signal.SIGINT and received in seen)
        is_first = not seen
        seen.add(received)
        if is_first:
            with suppress(RuntimeError):  # the signal arrived in the middle of another line
                _say("Stopping: the live trials save after this step. Ctrl-C again ends them at once.")

    previous = {each: signal.signal(each, handle) for each in (*STOP_SIGNALS, signal.SIGHUP)}
    try:
        yield seen
    finally:
        for each, handler in previous.items():
            signal.signal(each, handler)


@contextmanager
def _checked_and_claimed(
    grid: list[Combination], name: str | None, halving: bool, gpus: list[str]
) -> Iterator[CheckedSweep]:
    """Check the sweep and claim it. The check comes first, so that bad input leaves nothing in `runs/`."""
    runs = grid[0].project.runs
    while True:
        chosen, findings = choose_name(grid, name, halving)
        as_checked = Sweep.read(runs, chosen)
        with preparing_data() as progress:
            checked = check_sweep(grid, chosen, halving, gpus, progress)
        with _claimed(checked.sweep):
            if Sweep.read(runs, chosen) == as_checked:  # or another command has trained it meanwhile
                print_findings([*findings, *checked.findings])
                yield checked
                return


def _print_plan(sweep: Sweep) -> None:
    stops = max((trial.stops for trial in sweep.trials), key=lambda stops: stops[-1])
    rungs = ", ".join(f"{size} to step {stop:,}" for size, stop in zip(sweep.sizes, stops, strict=True))
    _say(f"Sweep {sweep.name}: {counted(len(sweep.trials), 'trial')}, ranked by {sweep.metric}: {rungs}.")
    _say(f"`wb watch {sweep.name}` shows their curves.")


def _status(sweep: Sweep, trial: SweepTrial) -> str:
    if trial.name == sweep.best:
        return "best"
    return trial.dropped or "waiting"


def _table(sweep: Sweep) -> Table:
    """Tabulate the trials in the order of the grid."""
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in ("run", *sweep.trials[0].values):
        table.add_column(inline(heading), overflow="fold")
    for heading in ("steps", f"best {sweep.metric}"):
        table.add_column(inline(heading), justify="right", no_wrap=True)
    table.add_column("", no_wrap=True)
    for trial in sweep.trials:
        values = map(value_text, trial.values.values())
        cells = [trial.name, *values, f"{trial.steps}/{trial.stops[-1]}", number(trial.score)]
        style = "bold green" if trial.name == sweep.best else ""
        table.add_row(*map(inline, [*cells, _status(sweep, trial)]), style=style)
    return table


def _edge_notes(sweep: Sweep, winner: SweepTrial) -> list[str]:
    """Point out each number whose best value is at an end of those tried, since a better may lie beyond."""
    notes = []
    for key, value in winner.values.items():
        tried = [trial.values[key] for trial in sweep.trials]
        if key != "seed" and all(type(each) in (int, float) for each in tried) and len(set(tried)) > 2:
            if value == max(tried):
                notes.append(f"Its {key} is the highest that was tried, so a higher one may be better.")
            elif value == min(tried) and value > 0:
                notes.append(f"Its {key} is the lowest that was tried, so a lower one may be better.")
    return notes


def _conclusion(sweep: Sweep) -> list[str]:
    """Say which trial won, at what cost, and what to do next."""
    winner = next(trial for trial in sweep.trials if trial.name == sweep.best)
    trained = sum(trial.steps for trial in sweep.trials)
    full = sum(trial.stops[-1] for trial in sweep.trials)
    score = f"{sweep.metric} {number(winner.score)}"
    lines = [f"Best: {winner.name} ({describe_values(winner.values)}), with {score}."]
    lines += _edge_notes(sweep, winner)
    reader = RunReader(sweep.run(winner))
    if reader.baseline and reader.baseline_is_best:
        lines.append(f"That is no better than before training: {number(reader.baseline[reader.best_key])}.")
    elif reader.best and reader.best["step"] != reader.step:
        lines.append(f"It reached that at step {reader.best['step']:,}, whose weights are `--step best`.")
    lines.append(f"The sweep trained {trained:,} of the full grid's {full:,} steps ({trained / full:.0%}).")

    others = [trial for trial in sweep.trials if trial is not winner and sweep.run(trial).marker.is_file()]
    if rival := next((trial for trial in others if sweep.run(trial).model.is_dir()), None):
        command = shlex.join(["wb", "eval", rival.name, winner.name, "--step", "best"])
        lines.append(f"`{command}` tells whether its lead over {rival.name} is more than noise.")
    if resumable := [trial for trial in others if sweep.run(trial).checkpoints()]:
        folders = [sweep.run(trial).checkpoint_folder for trial in resumable]
        size = sum(path.stat().st_size for folder in folders for path in folder.rglob("*") if path.is_file())
        command = shlex.join(["wb", "runs", "prune", *(trial.name for trial in resumable)])
        lines.append(f"The others' checkpoints take {size_text(size)}. `{command}` keeps only their models.")
    return lines


def _report(sweep: Sweep, console: Console) -> None:
    console.print(_table(sweep))
    lines = [
        f"{trial.name} {trial.dropped}: {trial.reason}"
        for trial in sweep.trials
        if trial.dropped not in (None, OUTSCORED)
    ]
    lines += (
        _conclusion(sweep) if sweep.best else ["The sweep has not finished. The same command continues it."]
    )
    console.print(literal("\n".join(["", *lines])), soft_wrap=True)


def _as_json(sweep: Sweep) -> dict[str, object]:
    trials = [
        {
            "name": trial.name,
            "values": trial.values,
            "steps": trial.steps,
            "score": trial.score,
            "status": _status(sweep, trial),
            "reason": trial.reason,
        }
        for trial in sweep.trials
    ]
    return {"name": sweep.name, "metric": sweep.metric, "best": sweep.best, "trials": trials}


@app.command()
def sweep(
    varied: Annotated[
        list[str], Option("--vary", metavar="KEY=V1,V2", help="A setting and its values. Repeatable.")
    ],
    name: Annotated[
        str | None,
        Option(
            "--name", metavar="NAME", help="Its runs are NAME-1, NAME-2, ... Default: sweep-1, sweep-2, ..."
        ),
    ] = None,
    model: options.Model = None,
    data: options.Data = None,
    dtype: options.Dtype = None,
    zero: options.Zero = None,
    nproc: Annotated[int | None, Option(metavar="N", help="Ranks for each trial. Default: 1.")] = None,
    steps: Annotated[int | None, Option(metavar="N", help="The steps of a full run.")] = None,
    assignments: options.Set = None,
    stage: options.Stage = None,
    no_halving: Annotated[bool, Option("--no-halving", help="Train every trial to its end.")] = False,
    as_json: options.Json = False,
) -> None:
    """Find the best settings: train every combination a little, and only the better half further.

    Trials are ordinary runs, ranked by eval.best_by, and train side by side on several GPUs. The winner is
    the very run that it would have been alone. The same command continues a sweep that was interrupted.

    Example: wb sweep --vary train.lr=1e-5,3e-5,1e-4,3e-4
    """
    forgo_torch()
    fixed = options.overrides(
        assignments, model=model, data=data, dtype=dtype, zero=zero, nproc=nproc, steps=steps
    )
    grid = make_grid(varied, fixed, stage)
    gpus = gpu_ids(detect())
    failure = None
    with _checked_and_claimed(grid, name, not no_halving, gpus) as checked:
        if checked.sweep.best is None:
            _print_plan(checked.sweep)
        runner = SweepRunner(checked, gpus, _say)
        with _signals_reach(runner) as signals:
            try:
                runner.run()
            except WorkbenchError as error:
                failure = error
    if failure:
        print_error(failure)
    else:
        _report(checked.sweep, err if as_json else out)
    if as_json:
        print_json(_as_json(checked.sweep))
    if failure:
        raise typer.Exit(failure.exit_code)
    if signals and checked.sweep.best is None:
        raise typer.Exit(130)
