"""From a project to a run's folder that is ready to launch, and its launch."""

import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from workbench.config.project import Project
from workbench.data.dataset import Dataset
from workbench.ds.hardware import Hardware
from workbench.ds.plan import Plan
from workbench.errors import WorkbenchError
from workbench.files import write_text
from workbench.findings import Finding
from workbench.runs.create import create_attempt, create_run
from workbench.runs.job import Job
from workbench.runs.layout import Attempt


def refuse_unsupported(project: Project, plan: Plan, hardware: Hardware) -> None:
    settings = project.settings
    gpus = len(hardware.gpus)
    refusals = [
        (
            settings.objective not in ("sft", "pretrain"),
            "objective",
            "this version trains only sft and pretrain",
        ),
        (settings.lora.rank > 0, "lora.rank", "this version trains no adapters; it must be 0"),
        (bool(settings.stages), "stages", "this version runs no stages; it must be empty"),
        (0 < gpus < plan.world_size, "launch.nproc", f"each rank needs a GPU, and {gpus} can be seen"),
    ]
    for refused, key, reason in refusals:
        if refused:
            raise WorkbenchError(reason, where=project.where(key), fix=f"Change {key}.")


def write_run(
    project: Project,
    name: str | None,
    model: str,
    dataset: Dataset,
    plan: Plan,
    config: dict[str, Any],
    findings: Sequence[Finding],
) -> Attempt:
    run = create_run(project.runs, name, project.settings.objective)
    attempt = create_attempt(run, 1)
    write_text(run.deepspeed_json, json.dumps(config, indent=2) + "\n")
    notes = [": ".join(filter(None, (item.level, item.where, item.message))) for item in findings]
    Job(project.settings.model_dump(), asdict(plan), model, dataset.manifest, dataset.steps, notes).write(
        attempt
    )
    return attempt


def launch(attempt: Attempt) -> None:
    """Start the supervisor in a session of its own, so that the run outlives the terminal."""
    with (attempt.path / "supervisor.log").open("ab") as log:
        # -P: a file such as `random.py` in the user's folder must not be imported in place of a library.
        subprocess.Popen(
            [sys.executable, "-P", "-m", "workbench.launch.supervisor", str(attempt.path)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
