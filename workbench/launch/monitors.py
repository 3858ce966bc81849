"""The packages that the monitors need, looked for before a run starts."""

from importlib.metadata import distributions

from workbench.config.project import Project
from workbench.errors import WorkbenchError

_FIXES = {
    "tensorboard": "Run `pip install tensorboard`, or set it to false.",
    "wandb": "Run `pip install wandb`, or set it to null. That package takes the name `wb`: use `workbench`.",
}


def require_monitors(project: Project) -> None:
    # By its metadata: a folder of logs called wandb or tensorboard would pass for the module.
    for package, fix in _FIXES.items():
        if getattr(project.settings.monitor, package) and not any(distributions(name=package)):
            raise WorkbenchError(
                f"{package} is not installed", where=project.where(f"monitor.{package}"), fix=fix
            )
