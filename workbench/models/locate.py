"""Resolves the name of a model: `tiny`, `run:NAME`, a folder, or a model on Hugging Face."""

import os

from workbench.config.project import Project
from workbench.errors import WorkbenchError
from workbench.findings import Place
from workbench.models.adapters import ADAPTER_CONFIG
from workbench.models.hub import HUB_NAME
from workbench.runs.layout import Run, find_run
from workbench.runs.reader import RunReader


def locate_model(project: Project, key: str = "model") -> str:
    """Return the model that the setting `key` names, as an absolute folder or a Hugging Face name."""
    name: str = project.value(key)
    if name == "tiny":
        from workbench.models import tiny  # it imports numpy and tokenizers

        return str(tiny.materialise(project.cache, project.settings.seed))
    if name.startswith("run:"):
        run = find_run(name.removeprefix("run:"), project.runs)
        if not run.model.is_dir():
            raise _no_model_error(run, project.where(key))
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


def _no_model_error(run: Run, where: Place) -> WorkbenchError:
    reader = RunReader(run)
    if reader.status == "finished" and not reader.is_external:
        return WorkbenchError(
            f"run {run.name} has finished, but {run.model} is missing",
            where=where,
            fix="Restore it from a copy, or name another model.",
        )
    return WorkbenchError(
        f"run {run.name} has no model/: it has not finished, or another trainer wrote it",
        where=where,
        fix="Name a finished run; `wb runs list` shows them. Or give a model's folder.",
    )
