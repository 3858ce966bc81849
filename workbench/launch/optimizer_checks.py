"""Refuses what `train.optimizer` cannot do, before a run is made or resumed."""

import re
from importlib.metadata import distributions

from workbench.config.optimizers import OPTIMIZERS
from workbench.config.project import Project
from workbench.ds.plan import Plan
from workbench.errors import WorkbenchError
from workbench.runs.checkpoints import Manifest
from workbench.runs.layout import Run

OLDEST_BITSANDBYTES = "0.50"


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def check_optimizer(project: Project) -> None:
    """Refuse a ZeRO stage or an offload that the optimizer cannot run with, or a package that it lacks."""
    name, deepspeed = project.settings.train.optimizer, project.settings.deepspeed
    spec, where = OPTIMIZERS[name], project.where("train.optimizer")
    if deepspeed.offload != "none" and not spec.can_offload:
        raise WorkbenchError(
            f"{name} cannot be offloaded ({project.where('deepspeed.offload')}): it is too slow on the host",
            where=where,
            fix="Set deepspeed.offload to none, or train.optimizer to adamw.",
        )
    if deepspeed.zero_stage > spec.highest_stage:
        raise WorkbenchError(
            f"{name} needs whole matrices, and ZeRO stage {deepspeed.zero_stage} splits every one "
            f"({project.where('deepspeed.zero_stage')})",
            where=where,
            fix=f"Set deepspeed.zero_stage to {spec.highest_stage}, or train.optimizer to adamw.",
        )
    if name == "adamw_8bit":
        installed = next(iter(distributions(name="bitsandbytes")), None)
        if installed is None or _numbers(installed.version) < _numbers(OLDEST_BITSANDBYTES):
            found = "it is not installed" if installed is None else f"{installed.version} is installed"
            raise WorkbenchError(
                f"{name} needs bitsandbytes {OLDEST_BITSANDBYTES} or later, and {found}",
                where=where,
                fix=f"Run `pip install 'bitsandbytes>={OLDEST_BITSANDBYTES}'`, "
                "or set train.optimizer to adamw.",
            )


def check_resumed_ranks(project: Project, plan: Plan, earlier: Run, step: int) -> None:
    """Refuse to load the checkpoint of `step` on another number of ranks, if it cannot be converted."""
    name = project.settings.train.optimizer
    if not step or plan.zero_stage == 0 or OPTIMIZERS[name].can_change_ranks:
        return
    saved_on = Manifest.read(earlier.checkpoint(step)).world_size
    if saved_on != plan.world_size:
        raise WorkbenchError(
            f"the number of ranks was {saved_on} and would be {plan.world_size}, "
            f"but the state of {name} cannot be sharded anew",
            where=project.where("launch.nproc"),
            fix="Resume it with the same launch.nproc and number of nodes, or start a new run.",
        )
