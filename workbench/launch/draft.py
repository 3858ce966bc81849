"""Everything about a launch that can be decided and checked before any folder is made."""

import platform
import socket
from dataclasses import asdict, dataclass
from hashlib import sha256
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import psutil

from workbench.adapters import base_of
from workbench.config.project import Project, file_settings
from workbench.data.dataset import Dataset
from workbench.data.encoding import Progress
from workbench.data.prepare import prepare
from workbench.data.tokenizer import model_folder
from workbench.ds.hardware import Hardware, detect
from workbench.ds.plan import make_plan
from workbench.ds.render import render
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.launch.cluster import Cluster
from workbench.launch.ingredients import check_model, gather_extras, remarks
from workbench.launch.support import refuse_unsupported
from workbench.models.locate import locate_model
from workbench.runs.job import Job

LIBRARIES = ("wb-workbench", "torch", "deepspeed", "transformers", "tokenizers", "numpy")


@dataclass
class Draft:
    project: Project
    job: Job
    deepspeed: dict[str, Any]
    dataset: Dataset
    findings: list[Finding]


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None


def environment(hardware: Hardware) -> dict[str, Any]:
    return {
        "versions": {"python": platform.python_version()} | {name: _version(name) for name in LIBRARIES},
        "host": socket.gethostname(),
        "platform": platform.platform(),
        "cpus": psutil.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": list(hardware.gpus),
    }


def make_draft(
    project: Project, cluster: Cluster, model: str | None = None, progress: Progress | None = None
) -> Draft:
    """The quickest checks come first."""
    refuse_unsupported(project)
    hardware, meeting = detect(), cluster.describe()
    plan, choices = make_plan(project, hardware, cluster.nodes)
    if 0 < len(hardware.gpus) < plan.world_size // cluster.nodes:
        message = f"each rank needs a GPU, and {len(hardware.gpus)} can be seen"
        raise WorkbenchError(
            message, where=project.where("launch.nproc"), fix="Lower it, or leave it at auto."
        )
    render(project, plan)
    model = model or locate_model(project)
    check_model(project, model)
    dataset = prepare(project, model, progress)
    deepspeed, rendering = render(project, plan, steps=dataset.steps)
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
        file_settings=(file_settings(project.root) or project.settings).model_dump(),
        environment=environment(hardware),
        cluster=meeting,
        extras=gather_extras(project, model, dataset, progress),
    )
    return Draft(
        project,
        job,
        deepspeed,
        dataset,
        [*choices, *dataset.findings, *rendering, *remarks(project, model, dataset)],
    )
