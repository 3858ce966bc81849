import json
from typing import Annotated, Any

from typer import Option
from typer.core import TyperCommand

from workbench.commands import staging
from workbench.commands.common import options
from workbench.commands.common.follow import Interrupts, Showing
from workbench.commands.common.group import command_app
from workbench.commands.common.output import err, print_findings, print_json
from workbench.commands.starting import Start, print_draft
from workbench.config.explain import leaf_keys
from workbench.config.project import Override, require_root
from workbench.errors import WorkbenchError
from workbench.launch import asking, slurm
from workbench.launch.cluster import Cluster
from workbench.launch.pipeline import Pipeline
from workbench.launch.resume import choose_checkpoint
from workbench.launch.start import launch
from workbench.models.lazy_transformers import forgo_torch
from workbench.views.text import literal

app = command_app()


class _PointingToSet(TyperCommand):
    """Answers a setting that is tried as a flag, such as --lr."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        known = {flag for parameter in self.params for flag in parameter.opts}
        for flag in (word.partition("=")[0] for word in args if word.startswith("--")):
            if flag not in known and (key := _setting_for(flag)):
                raise WorkbenchError("is a setting, not a flag", where=flag, fix=f"Write --set {key}=VALUE.")
        return super().parse_args(ctx, args)


def _setting_for(flag: str) -> str | None:
    name = flag.removeprefix("--").replace("-", "_")
    return next(
        (key for key in leaf_keys() if name in (key, key.replace(".", "_"), key.split(".")[-1])), None
    )


def _asked(
    overrides: list[Override], name: str | None, resume: str | None, stage: str | None
) -> Start | Pipeline:
    if resume is not None and (found := asking.by_reference(resume, overrides, name, stage)):
        print_findings(found[1])
        return found[0]
    start = Start.of(overrides, name, resume)
    if resume is None and (stage is not None or start.project.settings.stages):
        return asking.by_name(start.project.root, overrides, name, stage)
    if stage is not None:
        raise WorkbenchError(f"{resume} goes on as a run of its own", where="--stage", fix="Leave it out.")
    return start


def _submit(asked: Start | Pipeline, nodes: int, print_only: bool, showing: Showing) -> None:
    """What would be refused is found now, not after the queue."""
    if isinstance(asked, Pipeline):
        review = staging.reviewed(asked, Cluster())
        if not review.drafts:
            return staging.conclude_finished(review.pipeline, showing)
        stage, draft = next(iter(review.drafts.items()))
        if earlier := review.pipeline.reader(stage):
            choose_checkpoint(earlier, draft)
        staging.print_drafts(review)
        name, script = review.pipeline.runs[stage], slurm.render_pipeline_script(review.pipeline, nodes)
    else:
        draft, earlier = asked.draft(Cluster()), asked.earlier
        if earlier:
            choose_checkpoint(earlier, draft)
        print_draft(draft)
        name = asked.name or ""
        script = slurm.render_script(asked.project, asked.name, nodes, earlier.run.name if earlier else None)
    if print_only:
        print(script, end="")
        return
    job = slurm.submit(draft.project, script)
    name = name or slurm.default_name(draft.project, job)
    err.print(literal(f"Submitted job {job}. Once it has started, `wb watch {name}` shows it."))
    if showing.as_json:
        print_json({"name": name, "slurm_job": job})


def _train_one(start: Start, cluster: Cluster, showing: Showing) -> None:
    if cluster.node == 0:
        attempt = start.attempt(cluster)
    else:
        err.print(literal(f"Waiting for node 0 to start the run in {start.project.runs}"))
        attempt = cluster.await_attempt(start.project.runs, [start.name] if start.name else [])
    interrupts = Interrupts(attempt)
    launch(attempt, cluster.node)
    showing.conclude(showing.follow(attempt, interrupts, quiet=cluster.node > 0), interrupts)


@app.command(cls=_PointingToSet)
def train(
    name: Annotated[
        str | None,
        Option(
            "--name", metavar="NAME", help="The run's name. Default: sft-1, sft-2, ... Stage S is NAME-S."
        ),
    ] = None,
    model: options.Model = None,
    data: options.Data = None,
    dtype: options.Dtype = None,
    zero: options.Zero = None,
    nproc: Annotated[
        int | None, Option(metavar="N", help="Processes on each node. Default: one a GPU.")
    ] = None,
    steps: Annotated[int | None, Option(metavar="N", help="Optimizer steps, in place of epochs.")] = None,
    assignments: options.Set = None,
    stage: Annotated[str | None, Option(metavar="S", help="Train only this stage of wb.yaml.")] = None,
    resume: Annotated[
        str | None, Option(metavar="RUN", help="Continue a run or a pipeline. With a new --name, fork it.")
    ] = None,
    detach: Annotated[bool, Option("--detach", help="Return as soon as the run exists.")] = False,
    no_tui: Annotated[bool, Option("--no-tui", help="Print plain lines, not the dashboard.")] = False,
    as_json: options.Json = False,
    nnodes: Annotated[
        int | None, Option(metavar="N", min=1, help="How many nodes. Default: Slurm's, or 1.")
    ] = None,
    node_rank: Annotated[int | None, Option(metavar="N", help="This node's number, from 0.")] = None,
    rdzv_endpoint: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Node 0's address. Default: its host name and a free port."),
    ] = None,
    use_slurm: Annotated[
        bool, Option("--slurm", help="Submit a job that saves, requeues and resumes.")
    ] = False,
    print_only: Annotated[bool, Option("--print", help="With --slurm: print the script instead.")] = False,
    submitted: Annotated[str | None, Option("--pipeline", hidden=True)] = None,  # from a Slurm script
) -> None:
    """Train on DeepSpeed, under a live dashboard. The run outlives the terminal.

    Any setting without a flag is given with --set, as in --set train.lr=1e-4. If wb.yaml has stages, they run
    in order, and the same command again skips the finished ones and resumes the broken one.

    Example: wb train --name first --data chats.jsonl --dtype bf16
    """
    if print_only and (as_json or not use_slurm):
        raise WorkbenchError(
            "prints a Slurm script", where="--print", fix="Use it with --slurm, and no --json."
        )
    forgo_torch()
    overrides = options.overrides(
        assignments, model=model, data=data, dtype=dtype, zero=zero, nproc=nproc, steps=steps
    )
    showing = Showing(detach, no_tui, as_json)
    asked = (
        Pipeline.from_values(require_root(), json.loads(submitted))
        if submitted
        else _asked(overrides, name, resume, stage)
    )
    if isinstance(asked, Start) and asked.in_place and asked.in_place.status == "finished":
        err.print("It has finished. To train further, fork it with --name and more --steps.")
        return showing.conclude(asked.in_place)
    if use_slurm:
        return _submit(asked, nnodes or 1, print_only, showing)
    cluster = Cluster.find(nnodes, node_rank, rdzv_endpoint)
    if isinstance(asked, Pipeline):
        return staging.train_stages(asked, cluster, showing)
    _train_one(asked, cluster, showing)
