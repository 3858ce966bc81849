"""Share a machine's GPUs among the trials that train side by side."""

import os
from collections.abc import Collection, Sequence

from workbench.config.project import Project
from workbench.hardware import Hardware


def gpu_ids(hardware: Hardware) -> list[str]:
    """Name each usable GPU as CUDA_VISIBLE_DEVICES would. If the user has set that, keep within it."""
    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    if selection is None:
        return [str(index) for index in range(len(hardware.gpus))]
    return [entry.strip() for entry in selection.split(",")][: len(hardware.gpus)]


def with_one_gpu(project: Project, gpus: Sequence[str]) -> Project:
    """Make `launch.nproc: auto` mean one GPU and not all. It is recorded, so a later resume is exact too."""
    if len(gpus) > 1 and project.settings.launch.nproc == "auto":
        return project.changed({"launch.nproc": 1})
    return project


def allot(project: Project, gpus: Sequence[str], in_use: Collection[Sequence[str]]) -> list[str] | None:
    """Choose free GPUs for a trial, or return None if it has to wait.

    `in_use` has the GPUs of each live trial. Without GPUs one trial trains at a time, on all the cores.
    """
    if not gpus:
        return None if in_use else []
    nproc = project.settings.launch.nproc
    needed = 1 if nproc == "auto" else nproc
    taken = {gpu for held in in_use for gpu in held}
    free = [gpu for gpu in gpus if gpu not in taken]
    return free[:needed] if len(free) >= needed else None
