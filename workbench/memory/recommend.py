"""Every way to shard a project, and the settings that give the fastest one that fits."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from workbench.config.project import Project
from workbench.ds.plan import LOWEST_STAGE
from workbench.hardware import Hardware
from workbench.memory.fit import Option, option_for
from workbench.memory.workload import Workload

_ORDER = (
    "deepspeed.zero_stage",
    "deepspeed.offload",
    "train.gradient_checkpointing",
    "train.micro_batch_size",
)


@dataclass(frozen=True)
class Advice:
    workload: Workload
    machine: Hardware
    current: Option
    options: list[Option]
    best: Option | None

    def commands(self, in_file: Project) -> list[str]:
        """In an order in which each leaves wb.yaml right, since `wb config set` refuses any other."""
        if self.best is None:
            return []
        wanted = self.best.project
        lowers = wanted.settings.deepspeed.zero_stage < in_file.settings.deepspeed.zero_stage
        prefix = f"stages.{wanted.stage}." if wanted.stage else ""
        return [
            f"wb config set {prefix}{key} {str(wanted.value(key)).lower()}"
            for key in (reversed(_ORDER) if lowers else _ORDER)
            if wanted.value(key) != in_file.value(key)
        ]

    def as_json(self, in_file: Project) -> dict[str, Any]:
        project, networks = self.current.project, self.workload.networks
        own = project.settings.train.gradient_checkpointing
        options = [_as_json(option) for option in self.options]
        return {
            "stage": project.stage,
            "parameters": networks[0].base,
            "trained_parameters": self.workload.trained,
            "exact": all(network.shape.exact for network in networks),
            "models": [{"role": x.name, "parameters": x.base, "trained": x.trained} for x in networks],
            "dtype": self.current.plan.dtype,
            "device": self.current.plan.device,
            "world_size": self.current.plan.world_size,
            "block_size": self.workload.block_size,
            "current": _as_json(self.current),
            "options": [option for option in options if option["gradient_checkpointing"] == own],
            "other_options": [option for option in options if option["gradient_checkpointing"] != own],
            "fastest": self.best and _as_json(self.best),
            "commands": self.commands(in_file),
        }


def _as_json(option: Option) -> dict[str, Any]:
    settings = option.project.settings
    return {
        "zero_stage": settings.deepspeed.zero_stage,
        "offload": settings.deepspeed.offload,
        "gradient_checkpointing": settings.train.gradient_checkpointing,
        "device_bytes": option.estimate.device_bytes,
        "host_bytes": option.host_bytes,
        "fits": option.fits,
        "parts": option.estimate.device,
        "pass_tokens": option.estimate.pass_tokens,
        "checkpoint_bytes": option.estimate.checkpoint,
    }


def _ways_to_shard(project: Project) -> Iterator[Project]:
    for checkpointing in (False, True):
        for offload, lowest in LOWEST_STAGE.items():
            for stage in range(lowest, 3 if project.settings.lora.base_4bit else 4):
                changes = {"deepspeed.zero_stage": stage, "deepspeed.offload": offload}
                yield project.changed(changes | {"train.gradient_checkpointing": checkpointing})


def _fastest(options: list[Option], own_stage: int) -> Option | None:
    """By an order, not a measurement. Stages 0 to 2 count as equal, so a project keeps its own if it can."""

    def slowness(option: Option) -> tuple[float, ...]:
        settings, stage = option.project.settings, option.plan.zero_stage
        cost = {"none": 1, "optimizer": 2, "all": 3}[settings.deepspeed.offload] * (1.2 if stage == 3 else 1)
        cost *= 4 / 3 if settings.train.gradient_checkpointing else 1
        asked = settings.deepspeed.zero_stage
        return cost, -option.estimate.pass_tokens, asked != own_stage, -asked

    return min((x for x in options if x.fits and x.is_allowed), key=slowness, default=None)


def advise(project: Project, workload: Workload, machine: Hardware, nodes: int = 1) -> Advice:
    def options_of(start: Project) -> list[Option]:
        return [option_for(way, workload, machine, nodes) for way in _ways_to_shard(start)]

    current, options = option_for(project, workload, machine, nodes), options_of(project)
    candidates = options
    if project.settings.train.micro_batch_size != "auto":  # smaller passes may do where the set ones do not
        automatic = options_of(project.changed({"train.micro_batch_size": "auto"}))
        candidates = [own if own.fits else other for own, other in zip(options, automatic, strict=True)]
    return Advice(
        workload, machine, current, options, _fastest(candidates, project.settings.deepspeed.zero_stage)
    )
