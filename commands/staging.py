"""`wb train` in a project with stages: start the pipeline, and show each stage in turn."""

import shlex
import time

import typer

from workbench.commands.common.follow import POLL_SECONDS, Display, Interrupts, print_report
from workbench.commands.common.output import err, print_error, print_findings
from workbench.commands.common.progress import tokenizing, working
from workbench.commands.starting import print_launch
from workbench.errors import WorkbenchError
from workbench.launch.cluster import Cluster
from workbench.launch.pipeline.check import CheckedPipeline, check_pipeline
from workbench.launch.pipeline.runner import start_runner
from workbench.launch.pipeline.stage import create_stage_attempt, errors_of_stage
from workbench.launch.pipeline.state import Pipeline
from workbench.launch.process.spawn import start_supervisor
from workbench.runs.layout import Attempt
from workbench.runs.outcome import Outcome
from workbench.runs.reader import RunReader
from workbench.views.text import literal


def train_stages(asked: Pipeline, cluster: Cluster, display: Display) -> None:
    """Start this node's part of a pipeline, and show it until it ends or the user leaves."""
    if cluster.node == 0:
        checked = check_stages(asked, cluster)
        if not checked.launches:
            conclude_finished(checked.pipeline, display)
            return
        pipeline = checked.pipeline
        attempt = _create_first_attempt(checked, cluster)
    elif all(_has_finished_own_run(asked, stage) for stage in asked.scope):
        conclude_finished(asked, display)
        return
    else:
        runs = asked.run(asked.scope[0]).path.parent
        err.print(literal(f"Waiting for node 0 to start the run in {runs}"))
        attempt = cluster.await_attempt(runs, [asked.own_run(stage) for stage in asked.runs])
        pipeline = Pipeline.read(asked.root, asked.name) or asked  # as node 0 has settled it
    interrupts = Interrupts(attempt, pipeline.folder)
    start_supervisor(attempt, cluster.node)
    start_runner(pipeline, cluster.node)
    _follow_stages(pipeline, attempt, display, interrupts, quiet=cluster.node > 0)


def check_stages(asked: Pipeline, cluster: Cluster) -> CheckedPipeline:
    """Check every stage under a spinner, and print what is found about the pipeline as a whole."""
    with working("Preparing the data") as say:
        checked = check_pipeline(asked, cluster, tokenizing(say), say)
    print_findings(checked.findings)
    return checked


def print_stages(checked: CheckedPipeline) -> None:
    """Print the run, findings and data of each stage to train. Later stages show only their warnings."""
    (first, first_launch), *later = checked.launches.items()
    err.print(literal(f"Stage {first} is {checked.pipeline.runs[first]}", "bold"))
    print_launch(first_launch)
    for stage, prepared in later:
        err.print(literal(f"Stage {stage} will follow as {checked.pipeline.runs[stage]}", "bold"))
        print_launch(prepared, with_notes=False)


def conclude_finished(pipeline: Pipeline, display: Display) -> None:
    """Say that no stage is left to train, and report the last one."""
    err.print("Nothing is left to train. A new --name trains it all again.")
    display.conclude(RunReader(pipeline.run(pipeline.scope[-1])))


def _create_first_attempt(checked: CheckedPipeline, cluster: Cluster) -> Attempt:
    pipeline = checked.pipeline
    stage, prepared = checked.first
    pipeline.claim(cluster)
    try:
        with errors_of_stage(stage), err.status("Starting"):
            attempt = create_stage_attempt(pipeline, prepared)
    except BaseException:
        Outcome("failed").write(pipeline.folder.outcome)  # gives up the claim
        raise
    print_stages(checked)
    return attempt


def _has_finished_own_run(pipeline: Pipeline, stage: str) -> bool:
    """Return whether node 0 is sure to skip the stage. It may yet train one whose run is borrowed."""
    if pipeline.runs[stage] != pipeline.own_run(stage):
        return False
    reader = pipeline.reader(stage)
    return reader is not None and reader.status == "finished"


def _await_attempt(pipeline: Pipeline, stage: str) -> Attempt | None:
    """Wait for the stage's attempt. Return None if the pipeline ends without it."""
    while True:
        has_ended = pipeline.outcome()  # read first, so that an attempt made just before the end is seen
        attempt = pipeline.attempt(stage)
        if attempt or has_ended:
            return attempt
        time.sleep(POLL_SECONDS)


def _await_outcome(pipeline: Pipeline) -> Outcome:
    while not (outcome := pipeline.outcome()):
        time.sleep(POLL_SECONDS)
    return outcome


def _follow_stages(
    pipeline: Pipeline, first: Attempt, display: Display, interrupts: Interrupts, quiet: bool
) -> None:
    later = list(pipeline.todo)[1:]
    reader = display.follow(first, interrupts, quiet)
    while later and reader.status == "finished" and not display.detach:
        with err.status(literal(f"Preparing stage {later[0]}")):
            attempt = _await_attempt(pipeline, later[0])
        if attempt is None:
            break
        later.pop(0)
        print_report(reader, display.console)
        interrupts.attempt = attempt
        reader = display.follow(attempt, interrupts, quiet)

    if reader.is_live or display.detach:
        if later:
            names = ", ".join(pipeline.runs[stage] for stage in later)
            err.print(literal(f"Then, each in its turn: {names}."))
        display.conclude(reader, interrupts)
        return

    outcome = _await_outcome(pipeline)
    display.conclude(reader, interrupts)
    if later and reader.status == "finished":  # the pipeline ended between two stages
        if outcome.error:
            print_error(WorkbenchError(outcome.error, fix=outcome.fix or ""))
            raise typer.Exit(1)
        name = shlex.quote(pipeline.name)
        err.print(literal(f"Stopped before stage {later[0]}. `wb train --resume {name}` goes on."))
        raise typer.Exit(130 if interrupts.seen else 0)
