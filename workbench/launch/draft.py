"""Everything about a launch that can be decided and checked before any folder is made."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from hashlib import sha256
from typing import Any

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
from workbench.launch.cluster import Cluster
from workbench.launch.ingredients import check_model, gather_extras, remarks
from workbench.launch.support import refuse_unsupported
from workbench.memory.fit import FEWEST_TOKENS, GIB, fit
from workbench.memory.sizes import workload_of
from workbench.models.adapters import base_of
from workbench.models.config import model_folder
from workbench.models.locate import locate_model
from workbench.models.shape import hidden_size_of
from workbench.runs.job import Job
from workbench.runs.layout import Run, read_json


@dataclass
class Draft:
    project: Project
    job: Job
    deepspeed: dict[str, Any]
    dataset: Dataset
    findings: list[Finding]


def _fitted(
    project: Project, plan: Plan, model: str, dataset: Dataset, hardware: Hardware, deepspeed: dict[str, Any]
) -> tuple[Plan, list[Finding]]:
    rollouts = project.settings.rollouts
    longest = int(lengths(dataset).max(initial=2)) + (rollouts.max_new_tokens if rollouts else 0)
    try:
        workload = workload_of(project, model, min(longest, dataset.block_size))
    except WorkbenchError:  # its sizes are not a transformer's, so passes stay small
        return replace(plan, pass_tokens=plan.pass_tokens and FEWEST_TOKENS * 4), []
    option = fit(project, plan, workload, hardware, deepspeed["zero_optimization"])
    if option.fits:
        return option.plan, []
    message = (
        f"this may not fit in memory: each rank needs about {option.estimate.device_bytes / GIB:.1f} GiB"
    )
    return option.plan, [Finding("warning", "", message, "`wb config plan` shows what does fit.")]


def make_draft(
    project: Project,
    cluster: Cluster,
    model: str | None = None,
    progress: Progress | None = None,
    earlier: Run | None = None,
) -> Draft:
    """The quickest checks come first. `earlier` is the run that this one continues."""
    hardware, meeting = detect(), cluster.describe()
    in_file = file_settings(project.root) or project.settings  # before it can be edited during tokenizing
    plan, choices = make_plan(project, hardware, cluster.nodes)
    refuse_unsupported(project.changed({"dtype": plan.dtype}))
    if 0 < len(hardware.gpus) < plan.world_size // cluster.nodes:
        message = f"each rank needs a GPU, and {len(hardware.gpus)} can be seen"
        raise WorkbenchError(
            message, where=project.where("launch.nproc"), fix="Lower it, or leave it at auto."
        )
    before = read_json(earlier.deepspeed_json, dict) if earlier and earlier.checkpoints() else None
    render(project, plan, trained_with=before)
    model = model or locate_model(project)
    check_model(project, model)
    dataset = prepare(project, model, progress)
    rendered = partial(
        render, project, steps=dataset.steps, hidden_size=hidden_size_of(project, model), trained_with=before
    )
    plan, warnings = _fitted(project, plan, model, dataset, hardware, rendered(plan)[0])
    deepspeed, rendering = rendered(plan)
    job = Job(
        settings=project.settings.model_dump(),
        plan=asdict(plan),
        model=model,
        data=dataset.manifest,
        steps=dataset.steps,
        notes=[],
        refusals={} if dataset.eval else {"eval": "it has no evaluation data"},
        model_digest=sha256((model_folder(project, base_of(model)) / "config.json").read_bytes()).hexdigest(),
        project=str(project.root),
        file_settings=in_file.model_dump(),
        environment=environment(hardware),
        cluster=meeting,
        extras=gather_extras(project, model, dataset, progress),
    )
    return Draft(
        project,
        job,
        deepspeed,
        dataset,
        [*choices, *dataset.findings, *rendering, *warnings, *remarks(project, model, dataset)],
    )
