"""Keeps a resumed run summing its gradients in the order in which it has summed them so far."""

from workbench.config.project import Project
from workbench.ds.plan import Plan
from workbench.runs.reader import RunReader


def with_kept_reduction(project: Project, plan: Plan, earlier: RunReader | None) -> Project:
    """Keep `deepspeed.reduce_once: auto` off for a continued run that had it off, as the first release's did.

    With another number of ranks the rounding changes anyway, and it is decided anew.
    """
    if not earlier or not earlier.run.checkpoints():
        return project
    job = earlier.job
    settings = {job.settings["deepspeed"].get("reduce_once", "auto"), project.settings.deepspeed.reduce_once}
    if settings == {"auto"} and job.plan["world_size"] == plan.world_size and not job.plan.get("reduce_once"):
        return project.changed({"deepspeed.reduce_once": False})
    return project
