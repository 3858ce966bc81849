import signal
from typing import Annotated

import typer

from workbench.commands import follow, options
from workbench.commands.app import command_app
from workbench.commands.output import err, out, print_findings, print_json
from workbench.config.project import Project
from workbench.data.prepare import prepare
from workbench.ds.hardware import detect
from workbench.ds.plan import make_plan
from workbench.ds.render import render
from workbench.launch.start import launch, refuse_unsupported, write_run
from workbench.models.locate import locate_model
from workbench.runs.create import check_name
from workbench.runs.layout import Attempt
from workbench.runs.reader import RunReader
from workbench.views import data as data_view
from workbench.views import runs as runs_view
from workbench.views.text import literal

app = command_app()


def create(project: Project, name: str | None) -> Attempt:
    """Check all that can be checked, quickest first. Only then is a folder made."""
    if name is not None:
        check_name(project.runs, name)
    hardware = detect()
    plan, choices = make_plan(project, hardware)
    refuse_unsupported(project, plan, hardware)
    render(project, plan)
    model = locate_model(project)
    with err.status("Reading and tokenizing the data"):
        dataset = prepare(project, model)
    config, remarks = render(project, plan, steps=dataset.steps)
    findings = [*choices, *dataset.findings, *remarks]
    print_findings(findings)
    err.print(literal(data_view.summary(dataset)))
    return write_run(project, name, model, dataset, plan, config, findings)


class Interrupts:
    """The first signal stops the run after its step. A second Ctrl-C ends it at once."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.seen = False
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, self._handle)

    def _handle(self, number: int, _frame: object) -> None:
        self.attempt.request("kill" if self.seen and number == signal.SIGINT else "stop").touch()
        if not self.seen:
            err.print("Stopping: saving after this step. Ctrl-C again ends it at once.")
        self.seen = True


@app.command()
def train(
    name: Annotated[
        str | None, typer.Option(metavar="N", help="The run's name. Default: sft-1, sft-2, ...")
    ] = None,
    model: options.Model = None,
    data: options.Data = None,
    dtype: options.Dtype = None,
    zero: options.Zero = None,
    nproc: Annotated[int | None, typer.Option(metavar="N", help="Training processes.")] = None,
    steps: Annotated[
        int | None, typer.Option(metavar="N", help="Optimizer steps, in place of epochs.")
    ] = None,
    assignments: options.Set = None,
    detach: Annotated[bool, typer.Option("--detach", help="Return as soon as the run exists.")] = False,
    no_tui: Annotated[bool, typer.Option("--no-tui", help="Print plain lines.")] = False,
    as_json: options.Json = False,
) -> None:
    """Train on DeepSpeed, under a live dashboard. The run outlives the terminal.

    Example: wb train --name first --data chats.jsonl --dtype bf16
    """
    project = options.load_project(
        assignments, model=model, data=data, dtype=dtype, zero=zero, nproc=nproc, steps=steps
    )
    attempt = create(project, name)
    interrupts = Interrupts(attempt)
    launch(attempt)
    reader = RunReader(attempt.run)
    console = err if as_json else out
    err.print(literal(f"Started {reader.run.name}: {runs_view.setup(reader.job.plan)}"))
    if not detach and not no_tui and not as_json and follow.has_terminal():
        from workbench.tui.dashboard import Dashboard

        Dashboard([reader], exit_when_done=True).run()
        reader.poll()
    elif not detach:
        follow.print_lines(reader, console)

    if reader.is_live:
        run = reader.run.name
        console.print(
            literal(f"{run} goes on. `wb watch {run}` shows it; `wb runs stop {run}` stops it."),
            soft_wrap=True,
        )
    else:
        follow.print_report(reader, console)
    if as_json:
        print_json(reader.report())
    if reader.outcome.error:
        raise typer.Exit(1)
    if interrupts.seen and reader.status == "stopped":
        raise typer.Exit(130)
