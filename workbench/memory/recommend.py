"""Try every way to shard a project, and recommend the fastest that fits."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from workbench.config.optimizers import OPTIMIZERS
from workbench.config.project import Project
from workbench.ds.plan import LOWEST_STAGE
from workbench.hardware import Hardware
from workbench.memory.fit import MemoryOption, fits_device, option_for
from workbench.memory.simulate import UNSEEN, NotSimulated, Simulation
from workbench.memory.traffic import sending_time
from workbench.memory.workload import Workload
from workbench.models.quantization import UNPACKABLE

_RECOMMENDED_KEYS = (
    "deepspeed.zero_stage",
    "deepspeed.offload",
    "train.gradient_checkpointing",
    "train.micro_batch_size",
    "deepspeed.reduce_once",
)

# The time of a step, relative to stages 0 to 2 with no offload and no traffic. These factors only rank the
# options: they are not measurements.
_OFFLOAD_SLOWDOWN = {"none": 1, "optimizer": 2, "all": 3}
_STAGE_3_SLOWDOWN = 1.2
_CHECKPOINTING_SLOWDOWN = 4 / 3  # a second forward pass, where a backward pass costs as much as two
_ACTIVATION_OFFLOAD_SLOWDOWN = 1.1  # a tiled MLP adds too little work to have a factor
_TIE = 1.05  # factors as rough as these cannot tell apart times that are closer than this
_MIN_BUSY_TOKENS = 1024  # a smaller micro-batch is taken to leave a GPU partly idle


@dataclass(frozen=True)
class Advice:
    """What `wb config plan` finds for one project or stage on one machine."""

    workload: Workload
    machine: Hardware
    current: MemoryOption
    """The project as it is set."""
    options: list[MemoryOption]
    """The project under each ZeRO stage and offload, without and with gradient checkpointing."""
    fastest: MemoryOption | None
    """The recommendation, or None if nothing fits."""
    simulation: Simulation | NotSimulated | None = None
    """A simulated run of `current`, if one was asked for."""

    def commands(self, in_file: Project) -> list[str]:
        """List the `wb config set` commands that turn `in_file`, what wb.yaml says, into the recommendation.

        Each command has to leave wb.yaml valid, and an offload needs a high enough stage. So the stage is
        raised first, but lowered last.
        """
        if self.fastest is None:
            return []
        wanted = self.fastest.project
        keys = list(_RECOMMENDED_KEYS)
        if wanted.settings.deepspeed.zero_stage < in_file.settings.deepspeed.zero_stage:
            keys.reverse()
        prefix = f"stages.{wanted.stage}." if wanted.stage else ""
        return [
            f"wb config set {prefix}{key} {str(wanted.value(key)).lower()}"
            for key in keys
            if wanted.value(key) != in_file.value(key)
        ]

    def as_json(self, in_file: Project) -> dict[str, Any]:
        """Return the document that `wb config plan --json` prints. `in_file` is as for `commands`."""
        project = self.current.project
        networks = self.workload.networks
        checkpointing = project.settings.train.gradient_checkpointing
        options = [_option_as_json(option) for option in self.options]
        models = [
            {
                "role": network.name,
                "parameters": network.base_parameters,
                "trained": network.trained_parameters,
            }
            for network in networks
        ]
        return {
            "stage": project.stage,
            "parameters": self.workload.policy.base_parameters,
            "trained_parameters": self.workload.trained_parameters,
            "exact": all(network.counts.exact for network in networks),
            "models": models,
            "dtype": self.current.plan.dtype,
            "device": self.current.plan.device,
            "world_size": self.current.plan.world_size,
            "block_size": self.workload.block_size,
            "current": _option_as_json(self.current) | self._simulation_as_json(),
            "options": [option for option in options if option["gradient_checkpointing"] == checkpointing],
            "other_options": [
                option for option in options if option["gradient_checkpointing"] != checkpointing
            ],
            "fastest": _option_as_json(self.fastest) if self.fastest else None,
            "commands": self.commands(in_file),
        }

    def _simulation_as_json(self) -> dict[str, Any]:
        result = self.simulation
        if result is None:
            return {}
        if isinstance(result, NotSimulated):
            return {"simulated_bytes": None, "simulation": None, "simulation_note": result.note}
        details = asdict(result) | {"fits": fits_device(self.current.plan, self.machine, result.peak_bytes)}
        details["unseen"] = list(UNSEEN)
        return {"simulated_bytes": details.pop("peak_bytes"), "simulation": details, "simulation_note": None}


def advise(project: Project, workload: Workload, machine: Hardware, nodes: int = 1) -> Advice:
    """Estimate every way to shard the project on `nodes` such machines, and pick the fastest that fits."""

    def options_of(start: Project) -> list[MemoryOption]:
        return [
            option_for(variant, workload, machine, nodes) for variant in _sharding_variants(start, workload)
        ]

    current = option_for(project, workload, machine, nodes)
    options = options_of(project)
    candidates = options
    if project.settings.train.micro_batch_size != "auto":
        # An automatic size may fit where the one that is set does not, or send less in fewer micro-batches.
        automatic = options_of(project.changed({"train.micro_batch_size": "auto"}))
        candidates = [
            as_set if as_set.fits and not _is_faster(other, as_set, workload) else other
            for as_set, other in zip(options, automatic, strict=True)
        ]
    candidates = [*candidates, *_reducing_once(candidates, workload, machine, nodes)]
    fastest = _fastest(candidates, workload, current_stage=project.settings.deepspeed.zero_stage)
    return Advice(workload, machine, current, options, fastest)


def _reducing_once(
    options: list[MemoryOption], workload: Workload, machine: Hardware, nodes: int
) -> Iterator[MemoryOption]:
    """Yield the options that can reduce once a step at the price of smaller micro-batches, unlike `auto`."""
    for option in options:
        is_open = option.project.settings.deepspeed.reduce_once == "auto" and not option.plan.reduce_once
        if is_open and option.plan.shards_sums and machine.gpus:
            forced = option_for(
                option.project.changed({"deepspeed.reduce_once": True}), workload, machine, nodes
            )
            if forced.estimate.micro_batch_tokens >= _MIN_BUSY_TOKENS and _is_faster(
                forced, option, workload
            ):
                yield forced


def _sharding_variants(project: Project, workload: Workload) -> Iterator[Project]:
    """Yield the project under each valid mix of gradient checkpointing, offload and ZeRO stage."""
    # ZeRO-3 shards only ordinary weights, so not QLoRA's, nor stored ones that cannot be unpacked.
    can_unpack = workload.policy.stored_format in (None, *UNPACKABLE)
    highest_stage = 3 if can_unpack and not project.settings.lora.base_4bit else 2
    optimizer = OPTIMIZERS[project.settings.train.optimizer]
    for checkpointing in (False, True):
        for offload, lowest_stage in LOWEST_STAGE.items():
            for stage in range(lowest_stage, highest_stage + 1):
                if not optimizer.runs_with(stage, offload):
                    continue
                yield project.changed(
                    {
                        "deepspeed.zero_stage": stage,
                        "deepspeed.offload": offload,
                        "train.gradient_checkpointing": checkpointing,
                    }
                )


def _slowdown(option: MemoryOption, workload: Workload) -> float:
    settings = option.project.settings
    factor: float = _OFFLOAD_SLOWDOWN[settings.deepspeed.offload]
    if option.plan.zero_stage == 3:
        factor *= _STAGE_3_SLOWDOWN
    if settings.train.gradient_checkpointing:
        factor *= _CHECKPOINTING_SLOWDOWN
    if option.plan.offload_activations:
        factor *= _ACTIVATION_OFFLOAD_SLOWDOWN
    return factor + sending_time(option.estimate.sent_bytes, workload, settings, option.plan)


def _is_faster(option: MemoryOption, other: MemoryOption, workload: Workload) -> bool:
    return option.fits and _TIE * _slowdown(option, workload) < _slowdown(other, workload)


def _fastest(options: list[MemoryOption], workload: Workload, current_stage: int) -> MemoryOption | None:
    """Pick the fastest of the options that fit and are allowed.

    Ties go to the larger micro-batch, then to the project's current stage, then to the higher stage.
    """

    def ranking(option: MemoryOption) -> tuple[float, ...]:
        stage = option.project.settings.deepspeed.zero_stage
        return -option.estimate.micro_batch_tokens, stage != current_stage, -stage

    usable = [option for option in options if option.fits and option.is_allowed]
    least = min((_slowdown(option, workload) for option in usable), default=0)
    tied = [option for option in usable if _slowdown(option, workload) <= _TIE * least]
    return min(tied, key=ranking, default=None)


def _option_as_json(option: MemoryOption) -> dict[str, Any]:
    settings = option.project.settings
    return {
        "zero_stage": settings.deepspeed.zero_stage,
        "offload": settings.deepspeed.offload,
        "gradient_checkpointing": settings.train.gradient_checkpointing,
        "tiled_mlp": option.plan.tiled_mlp,
        "offload_activations": option.plan.offload_activations,
        "reduce_once": option.plan.reduce_once,
        "sent_bytes": option.estimate.sent_bytes,
        "device_bytes": option.estimate.device_bytes,
        "host_bytes": option.host_bytes,
        "fits": option.fits,
        "parts": option.estimate.parts,
        "pass_tokens": option.estimate.micro_batch_tokens,
        "checkpoint_bytes": option.estimate.checkpoint_bytes,
        "model_bytes": option.estimate.model_bytes,
    }
