"""`wb train` in a project with stages."""

import shlex
import time

import typer

from workbench.commands.common.follow import POLL_SECONDS, Interrupts, Showing, print_report
from workbench.commands.common.output import err, print_error, print_findings
from workbench.commands.common.progress import preparing_data
from workbench.commands.starting import print_draft
from workbench.errors import WorkbenchError
from workbench.launch.cluster import Cluster
from workbench.launch.pipeline import Pipeline
from workbench.launch.review import Review, begin_stage, naming
from workbench.launch.start import launch
from workbench.runs.layout import Attempt
from workbench.runs.outcome import Outcome
from workbench.runs.reader import RunReader
from workbench.views import data as data_view
from workbench.views.text import literal


def reviewed(asked: Pipeline, cluster: Cluster) -> Review:
    with preparing_data() as progress:
        review = Review(asked, cluster, progress)
    print_findings(review.findings)
    return review


def print_drafts(review: Review) -> None:
    first, draft = next(iter(review.drafts.items()))
    err.print(literal(f"Stage {first} is {review.pipeline.runs[first]}", "bold"))
    print_draft(draft)
    for stage, draft in list(review.drafts.items())[1:]:
        err.print(literal(f"Stage {stage} will follow as {review.pipeline.runs[stage]}", "bold"))
        print_findings(finding for finding in draft.findings if finding.level != "note")
        err.print(literal(data_view.summary(draft.dataset)))


def conclude_finished(pipeline: Pipeline, showing: Showing) -> None:
    err.print("Nothing is left to train. A new --name trains it all again.")
    showing.conclude(RunReader(pipeline.run(pipeline.scope[-1])))


def _begin(review: Review, cluster: Cluster) -> Attempt:
    pipeline, (stage, draft) = review.pipeline, next(iter(review.drafts.items()))
    pipeline.claim(cluster)
    try:
        with naming(stage), err.status("Starting"):
            attempt = begin_stage(pipeline, draft)
    except BaseException:
        Outcome("failed").write(pipeline.folder.outcome)
        raise
    print_drafts(review)
    return attempt


def _is_done(pipeline: Pipeline, stage: str) -> bool:
    reader = pipeline.reader(stage) if pipeline.runs[stage] == pipeline.own_run(stage) else None
    return reader is not None and reader.status == "finished"


def train_stages(asked: Pipeline, cluster: Cluster, showing: Showing) -> None:
    if cluster.node == 0:
        review = reviewed(asked, cluster)
        if not review.drafts:
            return conclude_finished(review.pipeline, showing)
        pipeline, attempt = review.pipeline, _begin(review, cluster)
    elif all(_is_done(asked, stage) for stage in asked.scope):
        return conclude_finished(asked, showing)
    else:
        runs = asked.run(asked.scope[0]).path.parent
        err.print(literal(f"Waiting for node 0 to start the run in {runs}"))
        attempt = cluster.await_attempt(runs, [asked.own_run(stage) for stage in asked.runs])
        pipeline = Pipeline.read(asked.root, asked.name) or asked
    interrupts = Interrupts(attempt, pipeline.folder)
    launch(attempt, cluster.node)
    launch(pipeline.folder, cluster.node, "conductor")
    _follow(pipeline, attempt, showing, interrupts, quiet=cluster.node > 0)


def _await(pipeline: Pipeline, stage: str | None) -> Attempt | None:
    """The stage's attempt, or None once the pipeline has ended without it."""
    while True:
        has_ended = pipeline.outcome()
        if (attempt := pipeline.attempt(stage) if stage else None) or has_ended:
            return attempt
        time.sleep(POLL_SECONDS)


def _follow(
    pipeline: Pipeline, first: Attempt, showing: Showing, interrupts: Interrupts, quiet: bool
) -> None:
    later = list(pipeline.todo)[1:]
    reader = showing.follow(first, interrupts, quiet)
    while later and reader.status == "finished" and not showing.detach:
        with err.status(literal(f"Preparing stage {later[0]}")):
            attempt = _await(pipeline, later[0])
        if attempt is None:
            break
        print_report(reader, showing.console)
        interrupts.attempt, later = attempt, later[1:]
        reader = showing.follow(attempt, interrupts, quiet)
    if reader.is_live or showing.detach:
        if later:
            err.print(
                literal(f"Then, each in its turn: {', '.join(pipeline.runs[stage] for stage in later)}.")
            )
        return showing.conclude(reader, interrupts)
    _await(pipeline, None)
    showing.conclude(reader, interrupts)
    if later and reader.status == "finished" and (outcome := pipeline.outcome()):
        if outcome.error:
            print_error(WorkbenchError(outcome.error, fix=outcome.fix or ""))
            raise typer.Exit(1)
        err.print(
            literal(
                f"Stopped before stage {later[0]}. `wb train --resume {shlex.quote(pipeline.name)}` goes on."
            )
        )
        raise typer.Exit(130 if interrupts.seen else 0)
