"""What a MODEL names: `tiny`, `run:NAME`, a folder, or a model on Hugging Face."""

import os
import re

from workbench.config.project import Project
from workbench.errors import WorkbenchError
from workbench.runs.layout import find_run

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate_model(project: Project) -> str:
    """The project's model as an absolute folder or a Hugging Face name."""
    name = project.settings.model
    if name == "tiny":
        from workbench.models import tiny

        return str(tiny.materialise(project.cache, project.settings.seed))
    if name.startswith("run:"):
        run = find_run(name.removeprefix("run:"), project.runs)
        if not run.model.is_dir():
            raise WorkbenchError(
                f"run {run.name} has not finished, so it has no model",
                where=project.where("model"),
                fix="Name a finished run; `wb runs list` shows them.",
            )
        return str(run.model)
    folder = project.path(name)
    if os.path.isfile(folder / "config.json"):
        return str(folder.resolve())
    if os.path.exists(folder) or not HUB_NAME.fullmatch(name):
        raise WorkbenchError(
            f"{name} is not a folder with a config.json",
            where=project.where("model"),
            fix="Give a model's folder, a Hugging Face name, run:NAME, or tiny.",
        )
    return name
