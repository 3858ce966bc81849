import shlex
import signal
from typing import Annotated

import typer
from typer import Option

from workbench.commands import follow, options
from workbench.commands.group import command_app
from workbench.commands.output import err, out, print_json
from workbench.commands.starting import Start, print_draft
from workbench.errors import WorkbenchError
from workbench.launch import slurm
from workbench.launch.cluster import Cluster
from workbench.launch.resume import choose_checkpoint
from workbench.launch.start import launch
from workbench.runs.layout import Attempt
from workbench.runs.reader import RunReader
from workbench.runs.requests import STOP_SIGNALS
from workbench.views import runs as runs_view
from workbench.views.text import literal

app = command_app()


class Interrupts:
    """The first signal stops the run after its step. A second Ctrl-C ends it at once."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.seen: set[int] = set()
        for number in STOP_SIGNALS:
            signal.signal(number, self._handle)

    def _handle(self, number: int, _frame: object) -> None:
        if not self.seen:
            err.print("Stopping: saving after this step. Ctrl-C again ends it at once.")
        self.interrupt(number)

    def interrupt(self, number: int = signal.SIGINT) -> None:
        self.attempt.request("kill" if number == signal.SIGINT and number in self.seen else "stop").touch()
        self.seen.add(number)


def _submit(start: Start, nodes: int, print_only: bool, as_json: bool) -> None:
    project = start.project
    draft = start.draft(Cluster())  # what would be refused is found now, not after the queue
    if start.earlier:
        choose_checkpoint(start.earlier, draft)
    print_draft(draft)
    script = slurm.render_script(
        project, start.name, nodes, start.earlier.run.name if start.earlier else None
    )
    if print_only:
        print(script, end="")
        return
    job = slurm.submit(project, script)
    name = start.name or f"{project.settings.objective}-job{job}"
    err.print(literal(f"Submitted job {job}. Once it has started, `wb watch {name}` shows it."))
    if as_json:
        print_json({"name": name, "slurm_job": job})


def _conclude(reader: RunReader, as_json: bool) -> None:
    console, name = err if as_json else out, shlex.quote(reader.run.name)
    if reader.is_live:
        console.print(
            literal(f"It goes on: `wb watch {name}` shows it, `wb runs stop {name}` stops it."),
            soft_wrap=True,
        )
    else:
        follow.print_report(reader, console)
    if as_json:
        print_json(reader.report())
    if reader.status in ("failed", "lost"):
        raise typer.Exit(1)


@app.command()
def train(
    name: Annotated[
        str | None, Option(metavar="N", help="The run's name. Default: sft-1, sft-2, ...")
    ] = None,
    model: options.Model = None,
    data: options.Data = None,
    dtype: options.Dtype = None,
    zero: options.Zero = None,
    nproc: Annotated[int | None, Option(metavar="N", help="Training processes on each node.")] = None,
    steps: Annotated[int | None, Option(metavar="N", help="Optimizer steps, in place of epochs.")] = None,
    assignments: options.Set = None,
    resume: Annotated[
        str | None, Option(metavar="RUN", help="Continue a run. With a new --name, fork it.")
    ] = None,
    detach: Annotated[bool, Option("--detach", help="Return as soon as the run exists.")] = False,
    no_tui: Annotated[bool, Option("--no-tui", help="Print plain lines.")] = False,
    as_json: options.Json = False,
    nnodes: Annotated[
        int | None, Option(metavar="N", min=1, help="Machines. Default: Slurm's, or 1.")
    ] = None,
    node_rank: Annotated[int | None, Option(metavar="N", help="This machine's number, from 0.")] = None,
    rdzv_endpoint: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Node 0's address. Default: its host name and a free port."),
    ] = None,
    use_slurm: Annotated[
        bool, Option("--slurm", help="Submit a job that saves, requeues and resumes.")
    ] = False,
    print_only: Annotated[bool, Option("--print", help="With --slurm: print the script instead.")] = False,
) -> None:
    """Train on DeepSpeed, under a live dashboard. The run outlives the terminal.

    Example: wb train --name first --data chats.jsonl --dtype bf16
    """
    if print_only and (as_json or not use_slurm):
        raise WorkbenchError(
            "prints a Slurm script", where="--print", fix="Use it with --slurm, and no --json."
        )
    overrides = options.overrides(
        assignments, model=model, data=data, dtype=dtype, zero=zero, nproc=nproc, steps=steps
    )
    start = Start.of(overrides, name, resume)
    if start.in_place and start.in_place.status == "finished":
        err.print("It has finished. To train further, fork it with --name and more --steps.")
        return _conclude(start.in_place, as_json)
    if use_slurm:
        return _submit(start, nnodes or 1, print_only, as_json)

    cluster = Cluster.find(nnodes, node_rank, rdzv_endpoint)
    if cluster.node == 0:
        attempt = start.attempt(cluster)
    else:
        err.print(literal(f"Waiting for node 0 to start the run in {start.project.runs}"))
        attempt = cluster.await_attempt(start.project.runs, start.name)
    interrupts = Interrupts(attempt)
    launch(attempt, cluster.node)
    reader = RunReader(attempt.run)
    err.print(literal(f"Started {reader.run.name}: {runs_view.setup(reader.job.plan)}"))
    if not (detach or no_tui or as_json) and follow.has_terminal():
        from workbench.tui.dashboard import Dashboard

        Dashboard([reader], exit_when_done=True, interrupt=interrupts.interrupt).run()
        reader.poll()
    elif not detach:
        follow.print_lines(reader, err if as_json else out, quiet=cluster.node > 0)
    _conclude(reader, as_json)
    if interrupts.seen and reader.status == "stopped":
        raise typer.Exit(130)
