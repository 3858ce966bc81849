"""Keeps what a run has chosen for `train.tiled_mlp` and `train.offload_activations`, and tells of it."""

from workbench.config.project import Project
from workbench.ds.plan import LONG_CONTEXT_KEYS, Plan
from workbench.findings import Finding
from workbench.runs.reader import RunReader


def with_kept_choices(project: Project, earlier: RunReader | None) -> Project:
    """Replace each `auto` by what it was decided to be for the run that is continued.

    It is decided anew if there is no checkpoint yet, or if the user has changed a setting that it rests on.
    """
    if not earlier or not earlier.run.checkpoints():
        return project
    before, now = earlier.job.settings["train"], project.settings.train.model_dump()
    if any(before.get(key, "auto") != now[key] for key in ("gradient_checkpointing", *LONG_CONTEXT_KEYS)):
        return project
    return project.changed({f"train.{key}": earlier.job.plan.get(key, False) for key in LONG_CONTEXT_KEYS})


def long_context_notes(project: Project, plan: Plan) -> list[Finding]:
    """Say which of the settings `auto` has turned on."""
    return [
        Finding("note", f"train.{key}", "auto is true, so that the longest examples fit in memory")
        for key in LONG_CONTEXT_KEYS
        if getattr(plan, key) and getattr(project.settings.train, key) == "auto"
    ]
