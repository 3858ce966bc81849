"""What a MODEL names: `tiny`, `run:NAME`, a folder, or a model on Hugging Face."""

import os
import re

from workbench.config.project import Project
from workbench.errors import WorkbenchError
from workbench.models.adapters import ADAPTER_CONFIG
from workbench.runs.layout import find_run
from workbench.runs.reader import RunReader

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate_model(project: Project, key: str = "model") -> str:
    """The model that a setting names, as an absolute folder or a Hugging Face name."""
    name: str = project.value(key)
    if name == "tiny":
        from workbench.models import tiny

        return str(tiny.materialise(project.cache, project.settings.seed))
    if name.startswith("run:"):
        run = find_run(name.removeprefix("run:"), project.runs)
        if not run.model.is_dir():
            reader = RunReader(run)
            if reader.status == "finished" and not reader.is_external:
                raise WorkbenchError(
                    f"run {run.name} has finished, but {run.model} is missing",
                    where=project.where(key),
                    fix="Restore it from a copy, or name another model.",
                )
            raise WorkbenchError(
                f"run {run.name} has no model/: it has not finished, or another trainer wrote it",
                where=project.where(key),
                fix="Name a finished run; `wb runs list` shows them. Or give a model's folder.",
            )
        return str(run.model)
    folder = project.path(name)
    if any(os.path.isfile(folder / file) for file in ("config.json", ADAPTER_CONFIG)):
        return str(folder.resolve())
    if os.path.exists(folder) or not HUB_NAME.fullmatch(name):
        raise WorkbenchError(
            f"{name} is not a folder with a config.json",
            where=project.where(key),
            fix="Give a model's folder, a Hugging Face name, run:NAME, or tiny.",
        )
    return name
