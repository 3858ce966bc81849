"""`wb train`: read the flags, and start a run or a pipeline here or submit it to Slurm."""

import json
from typing import Annotated, Any

from typer import Option
from typer.core import TyperCommand

from workbench.commands import staging
from workbench.commands.common import options
from workbench.commands.common.follow import Display
from workbench.commands.common.group import command_app
from workbench.commands.common.output import err, print_findings, print_json
from workbench.commands.starting import Start, print_launch, train_run
from workbench.config.explain import leaf_keys
from workbench.config.project import Override, require_root
from workbench.errors import WorkbenchError
from workbench.launch import slurm
from workbench.launch.cluster import Cluster
from workbench.launch.decide import LaunchKind
from workbench.launch.pipeline.select import named_pipeline, resumed_pipeline
from workbench.launch.pipeline.state import Pipeline
from workbench.launch.queued import Submission
from workbench.models.lazy_transformers import forgo_torch
from workbench.objectives import DEFAULT_OBJECTIVE
from workbench.runs.removal import further_training_advice, was_pruned
from workbench.views.text import literal

app = command_app()

_NAME_HELP = (
    f"The run's name. Default: {DEFAULT_OBJECTIVE.name}-1, {DEFAULT_OBJECTIVE.name}-2, ... Stage S is NAME-S."
)


class _SettingAwareCommand(TyperCommand):
    """A command that answers a setting typed as a flag, such as --lr, with the --set that was meant."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        known = {flag for parameter in self.params for flag in parameter.opts}
        flags = [word.partition("=")[0] for word in args if word.startswith("--")]
        for flag in flags:
            if flag not in known and (key := _setting_for(flag)):
                raise WorkbenchError("is a setting, not a flag", where=flag, fix=f"Write --set {key}=VALUE.")
        return super().parse_args(ctx, args)


def _setting_for(flag: str) -> str | None:
    """Return the setting that a flag spells, as --train.lr, --train-lr and --lr all spell `train.lr`."""
    name = flag.removeprefix("--").replace("-", "_")
    for key in leaf_keys():
        if name in (key, key.replace(".", "_"), key.split(".")[-1]):
            return key
    return None


def _run_or_pipeline(
    overrides: list[Override], name: str | None, resume: str | None, stage: str | None
) -> Start | Pipeline:
    """Return the single run, or the pipeline, that the flags ask for."""
    if resume is not None and (found := resumed_pipeline(resume, overrides, name, stage)):
        pipeline, findings = found
        print_findings(findings)
        return pipeline
    start = Start.of(overrides, name, resume)
    if resume is None and (stage is not None or start.project.settings.stages):
        return named_pipeline(start.project.root, overrides, name, stage)
    if stage is not None:
        raise WorkbenchError(f"{resume} goes on as a run of its own", where="--stage", fix="Leave it out.")
    return start


def _submit(asked: Start | Pipeline, nodes: int, print_only: bool, display: Display) -> None:
    """Submit a Slurm job or print its script. Check the launch first, so that no error waits in the queue."""
    cluster = Cluster(is_queued=True)
    if isinstance(asked, Pipeline):
        checked = staging.check_stages(asked, cluster)
        if not checked.launches:
            staging.conclude_finished(checked.pipeline, display)
            return
        staging.print_stages(checked)
        _, prepared = checked.first
        launches = list(checked.launches.values())
        script = slurm.render_pipeline_script(checked.pipeline, nodes)
    else:
        prepared = asked.prepare(cluster)
        print_launch(prepared)
        launches = [prepared]
        resume = asked.earlier.run.name if asked.earlier else None
        script = slurm.render_script(asked.project, asked.name, nodes, resume)
    if print_only:
        print(script, end="")
        return
    project = prepared.spec.project
    job_id = slurm.submit(project, script)
    Submission.of(launches).write(project.runs, job_id)
    name = prepared.spec.name or slurm.default_name(project, job_id)
    err.print(literal(f"Submitted job {job_id}. Once it has started, `wb watch {name}` shows it."))
    if display.as_json:
        print_json({"name": name, "slurm_job": job_id})


@app.command(cls=_SettingAwareCommand)
def train(
    name: Annotated[str | None, Option("--name", metavar="NAME", help=_NAME_HELP)] = None,
    model: options.Model = None,
    data: options.Data = None,
    dtype: options.Dtype = None,
    zero: options.Zero = None,
    nproc: Annotated[
        int | None, Option(metavar="N", help="Ranks on each node. Default: one for each GPU.")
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
    # A pipeline's Slurm script passes `Pipeline.to_json()` here, in place of every other setting.
    submitted: Annotated[str | None, Option("--pipeline", hidden=True)] = None,
) -> None:
    """Train on DeepSpeed, under a live dashboard. The run outlives the terminal.

    Any setting without a flag is given with --set, as in --set train.lr=1e-4. If wb.yaml has stages, they run
    in order, and the same command again skips the finished ones and resumes the broken one.

    Example: wb train --name first --data chats.jsonl --dtype bf16
    """
    if print_only and (as_json or not use_slurm):
        fix = "Use it with --slurm, and no --json."
        raise WorkbenchError("prints a Slurm script", where="--print", fix=fix)
    forgo_torch()
    overrides = options.overrides(
        assignments, model=model, data=data, dtype=dtype, zero=zero, nproc=nproc, steps=steps
    )
    display = Display(detach, no_tui, as_json)
    asked: Start | Pipeline
    if submitted:
        asked = Pipeline.from_values(require_root(), json.loads(submitted))
    else:
        asked = _run_or_pipeline(overrides, name, resume, stage)

    # Resuming a finished run is no error, so that a requeued Slurm job ends well.
    resumed = asked.earlier if isinstance(asked, Start) and asked.kind is LaunchKind.RESUME else None
    if resumed and resumed.status == "finished":
        advice = "To train further, fork it with --name and more --steps."
        if was_pruned(resumed.run) or (resumed.checkpoints_were_deleted and resumed.run.model.is_dir()):
            advice = further_training_advice(resumed.run)
        err.print(literal(f"It has finished. {advice}"))
        display.conclude(resumed)
    elif use_slurm:
        _submit(asked, nnodes or 1, print_only, display)
    elif isinstance(asked, Pipeline):
        staging.train_stages(asked, Cluster.find(nnodes, node_rank, rdzv_endpoint), display)
    else:
        train_run(asked, Cluster.find(nnodes, node_rank, rdzv_endpoint), display)
