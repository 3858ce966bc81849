"""Prepare a launch: check it, tokenize its data, render DeepSpeed's JSON and build its Job.

New runs, resumes, forks and stages all come through `prepare_launch`, and so do the checks before a pipeline
starts and before a Slurm job is submitted. It fills the caches, and writes nothing in `runs/`.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, cast

from workbench.config.project import Project, file_settings
from workbench.data.dataset import Dataset
from workbench.data.encoding import Progress
from workbench.data.prepare import prepare
from workbench.data.stats import lengths
from workbench.ds.plan import Plan, make_plan
from workbench.ds.render import render
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.hardware import Hardware, detect, environment
from workbench.launch import hub_models, preflight
from workbench.launch.adapters import adapter_notes, check_adapters
from workbench.launch.allocation import findings_for_any_node, stand_in_hardware
from workbench.launch.cluster import Cluster
from workbench.launch.decide import LaunchKind, LaunchSpec
from workbench.launch.eval_checks import better_step_notes
from workbench.launch.inputs import RunInputs, config_digest, gather_extras
from workbench.launch.long_context import long_context_notes, with_kept_choices
from workbench.launch.optimizer_checks import check_resumed_ranks
from workbench.launch.reduction import with_kept_reduction
from workbench.launch.resume.checkpoint import StartingPoint, choose_checkpoint, require_checkpoints_kept
from workbench.launch.resume.compare import compare_inputs
from workbench.launch.reward_trial import try_scorers
from workbench.launch.untrained_tokens import untrained_token_warnings
from workbench.memory.fit import GIB, MIN_MICRO_BATCH_TOKENS, fit
from workbench.memory.networks import workload_of
from workbench.models.locate import locate_model
from workbench.models.recorded import recorded_model
from workbench.models.shape import hidden_size_of
from workbench.runs.create import check_name
from workbench.runs.job import DataRecord, EnvironmentRecord, Job, PlanRecord
from workbench.runs.layout import read_json


@dataclass(frozen=True)
class PreparedLaunch:
    """A launch that has passed every check, ready for `create.create_attempt`."""

    spec: LaunchSpec
    inputs: RunInputs
    job: Job
    starting_point: StartingPoint
    findings: list[Finding]
    """The warnings and notes for the user. `Job.notes` holds them as text."""


def prepare_launch(
    spec: LaunchSpec,
    cluster: Cluster,
    progress: Progress | None = None,
    say: Callable[[str], None] | None = None,
) -> PreparedLaunch:
    """Check a launch and build its Job, or raise the reason why it cannot start.

    `progress` is told how far tokenizing has come, and `say` when another slow step begins.
    """
    project, earlier = spec.project, spec.earlier
    _require_free(spec, cluster)
    if earlier:
        require_checkpoints_kept(earlier)
    cluster_record = cluster.describe()
    # Tokenizing can take long enough for wb.yaml to be edited, so the file is read before it.
    in_file = spec.file_settings or (file_settings(project.root) or project.settings).model_dump()

    inputs = resolve_inputs(spec, cluster, progress)
    findings = [*inputs.findings, *spec.changes]
    masked = list(earlier.job.masked_examples if earlier else spec.masked_examples)
    if masked:
        message = f"`wb blame --verify` has masked the loss of {len(masked):,} of this run's examples"
        findings.append(Finding("note", "", message))
    starting_point = StartingPoint()
    if earlier:
        if earlier.run.checkpoints():
            findings += compare_inputs(earlier, inputs)
            if say:
                say("Checking the checkpoint")
        # A login node is no place to read a whole checkpoint, and the job reads it anyway.
        starting_point, checkpoint_findings = choose_checkpoint(
            earlier, project, inputs.dataset.steps, in_full=not cluster.is_queued
        )
        check_resumed_ranks(project, inputs.plan, earlier.run, starting_point.step)
        findings += checkpoint_findings
    if not starting_point.step:
        findings += try_scorers(project, inputs.dataset, cluster.is_queued)

    job = Job(
        settings=project.settings.model_dump(),
        plan=cast(PlanRecord, asdict(inputs.plan)),
        model=inputs.model,
        data=cast(DataRecord, inputs.dataset.manifest),
        steps=inputs.dataset.steps,
        notes=[_as_note(finding) for finding in findings],
        model_digest=inputs.model_digest,
        refusals={} if inputs.dataset.eval else {"eval": "it has no evaluation data"},
        project=str(project.root),
        file_settings=in_file,
        environment=inputs.environment,
        cluster=cluster_record,
        start_step=starting_point.step,
        extras=inputs.extras,
        has_warnings=any(finding.level == "warning" for finding in findings),
        stop_step=spec.stop_step,
        masked_examples=masked,
    )
    return PreparedLaunch(spec, inputs, job, starting_point, findings)


def resolve_inputs(
    spec: LaunchSpec, cluster: Cluster, progress: Progress | None = None, *, will_train: bool = True
) -> RunInputs:
    """Turn the settings into a plan, located models, tokenized data and DeepSpeed's JSON.

    The quickest checks come first. With `will_train=False` the inputs are only compared with an earlier
    run's, so the models' weights need not be there.
    """
    project = spec.project
    hardware = stand_in_hardware(project) if cluster.is_queued else detect()
    if will_train:
        hardware.require_usable()
    plan, plan_findings = make_plan(project, hardware, cluster.nodes)
    if cluster.is_queued:
        plan_findings = findings_for_any_node(project, plan_findings)
    elif hardware.gpus and not hardware.gpu_memory:
        message = "the GPU does not tell the size of its memory, so wb cannot check that the run fits"
        fix = "`wb config plan --gpu-memory GIB` does, and train.micro_batch_size sets a micro-batch's size."
        plan_findings.append(Finding("warning", "", message, fix))
    preflight.check_settings(project.changed({"dtype": plan.dtype}))
    preflight.check_gpu_count(project, hardware, plan.world_size // cluster.nodes)

    earlier_job = spec.earlier.job if spec.earlier else None
    earlier_model = recorded_model(earlier_job, project) if earlier_job else None
    render_for = partial(
        render,
        project,
        hidden_size=hidden_size_of(project, earlier_model),
        trained_with=_trained_with(spec),
    )
    # Before anything slow, so that a typo in DeepSpeed's settings is reported at once.
    deepspeed, deepspeed_findings = render_for(plan)

    models = {"model": earlier_model or locate_model(project)}
    models |= {key: locate_model(project, key) for key in project.settings.named_models}
    models = {key: hub_models.at_commit(project, key, name, earlier_job) for key, name in models.items()}
    if will_train:
        for key, located in models.items():
            preflight.check_model_files(project, key, located)
    preflight.check_models(project, models, spec.stand_ins)
    check_adapters(project, models, is_under_way=bool(spec.earlier and spec.earlier.run.checkpoints()))
    model = models["model"]

    dataset = prepare(project, model, progress)
    preflight.check_references(project, dataset)
    to_fit = with_kept_reduction(with_kept_choices(project, spec.earlier), plan, spec.earlier)
    fitted, memory_findings = _fit_to_memory(to_fit, plan, model, dataset, hardware, deepspeed)
    if _render_is_outdated(project, plan, fitted):
        deepspeed, deepspeed_findings = render_for(fitted, steps=dataset.steps)
    if will_train:  # last, so that no other error waits for a download
        for key, located in models.items():
            hub_models.fetch(project, key, located)

    return RunInputs(
        project=project,
        plan=fitted,
        model=model,
        model_digest=config_digest(project, model),
        dataset=dataset,
        deepspeed=deepspeed,
        extras=gather_extras(project, models, dataset, progress),
        environment=cast(EnvironmentRecord, environment(hardware)),
        findings=[
            *plan_findings,
            *dataset.findings,
            *deepspeed_findings,
            *memory_findings,
            *long_context_notes(project, fitted),
            *preflight.remarks(project, model, dataset),
            *adapter_notes(project, model),
            *([] if spec.earlier else better_step_notes(project, models)),
            *untrained_token_warnings(project, model, dataset),
        ],
        is_for_other_machine=cluster.is_queued,
    )


def _require_free(spec: LaunchSpec, cluster: Cluster) -> None:
    """Refuse to resume a run that is live, or to make a run under a name that is invalid or taken."""
    if spec.earlier and spec.kind is LaunchKind.RESUME:
        reader = spec.earlier
        if reader.is_live and not cluster.is_requeue_of(reader.job.cluster):
            raise WorkbenchError(
                f"it is {reader.status}, and cannot be resumed a second time",
                where=spec.name,
                fix=f"`wb watch {spec.name}` shows it, and `wb runs stop {spec.name}` stops it.",
            )
    elif spec.name is not None:
        check_name(spec.project.runs, spec.name)


def _trained_with(spec: LaunchSpec) -> dict[str, Any] | None:
    """Return the DeepSpeed JSON under which the earlier run saved its checkpoints, if it saved any."""
    if spec.earlier and spec.earlier.run.checkpoints():
        return read_json(spec.earlier.run.deepspeed_json, dict)
    return None


def _fit_to_memory(
    project: Project, plan: Plan, model: str, dataset: Dataset, hardware: Hardware, deepspeed: dict[str, Any]
) -> tuple[Plan, list[Finding]]:
    """Size automatic micro-batches to the memory, and warn if even the smallest may not fit."""
    longest = int(lengths(dataset).max(initial=2))
    if project.settings.sampling:
        longest += project.settings.sampling.max_new_tokens
    try:
        workload = workload_of(project, model, min(longest, dataset.block_size))
    except WorkbenchError:
        # Memory can be estimated only for a transformer, so any other model gets small micro-batches.
        if plan.pass_tokens:
            plan = replace(plan, pass_tokens=4 * MIN_MICRO_BATCH_TOKENS)
        return plan, []
    held_out = [part for examples in dataset.eval.values() for part in examples.parts]
    held_out_lengths = [int(store.index["length"][indices].max(initial=0)) for store, indices in held_out]
    workload = replace(workload, longest_held_out=max(held_out_lengths, default=None))
    option = fit(project, plan, workload, hardware, deepspeed["zero_optimization"])
    if option.fits:
        return option.plan, []
    needed = option.estimate.device_bytes / GIB
    message = f"this may not fit in memory: each rank needs about {needed:.1f} GiB"
    return option.plan, [Finding("warning", "", message, "`wb config plan` shows what does fit.")]


def _render_is_outdated(project: Project, rendered_for: Plan, fitted: Plan) -> bool:
    """Return whether DeepSpeed's JSON depends on something that was learnt only after it was rendered.

    The memory estimate reads the JSON's bucket sizes, and may then change two of its values: the micro-batch
    size, and the limit on gathered weights. And a scheduler in the project's own DeepSpeed settings must
    agree with the number of steps, which under `train.epochs` is known only once the data is tokenized.
    """
    if fitted.micro_batch_size != rendered_for.micro_batch_size:
        return True
    if fitted.live_parameters != rendered_for.live_parameters:
        return True
    own = project.settings.deepspeed
    may_have_scheduler = bool(own.template) or any(key.startswith("scheduler") for key in own.overrides)
    return may_have_scheduler and project.settings.train.steps is None


def _as_note(finding: Finding) -> str:
    return ": ".join(part for part in (finding.level, str(finding.place), finding.message) if part)
