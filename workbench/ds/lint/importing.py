"""An existing DeepSpeed config as the settings of a project."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from workbench.config.document import Document, Key, dotted
from workbench.config.project import FILE_NAME, Override, build
from workbench.ds.additions import OVERRIDES, leaves
from workbench.ds.lint import check
from workbench.ds.lint.batch_rules import MICRO, STEPS, TOTAL
from workbench.ds.lint.reading import AUTO, ParsedConfig
from workbench.ds.lint.rules import NO_EFFECT, ZERO, dtype_at, model_dtype, offload_device, stage_of
from workbench.ds.ownership import SCHEDULERS
from workbench.ds.plan import make_plan
from workbench.ds.render import BY_HIDDEN_SIZE, assemble
from workbench.errors import WorkbenchError
from workbench.findings import Finding, Level, Place
from workbench.hardware import Hardware

FLAG = "--from-deepspeed"
_RENAMED = {
    TOTAL: "train.batch_size",
    MICRO: "train.micro_batch_size",
    "gradient_clipping": "train.max_grad_norm",
    "optimizer.params.lr": "train.lr",
    "scheduler.params.warmup_max_lr": "train.lr",  # later, since DeepSpeed's scheduler has the last word
    "optimizer.params.weight_decay": "train.weight_decay",
    "scheduler.params.warmup_num_steps": "train.warmup",
    "scheduler.params.total_num_steps": "train.steps",
}
_MOVED = (
    *_RENAMED, STEPS, "fp16.enabled", "bf16.enabled", "torch_autocast", "scheduler.type", f"{ZERO}stage",
    f"{ZERO}cpu_offload", f"{ZERO}cpu_offload_param", "optimizer.params.torch_adam",
    f"{ZERO}offload_optimizer.device", f"{ZERO}offload_param.device",
)  # fmt: skip
_UNUSED = {
    "it needs DeepSpeed's compiled optimizers, and wb uses torch's": (
        f"{ZERO}zenflow", f"{ZERO}reflow", f"{ZERO}offload_optimizer.super_offload",
        f"{ZERO}offload_optimizer.ratio",
    ),
    "wb keeps master weights and Adam's moments in fp32": (
        "fp16.fp16_master_weights_and_grads", "bf16.bf16_master_weights_and_grads",
        "bf16.bf16_optimizer_states",
    ),
    "Hugging Face's models do not read it; wb has train.gradient_checkpointing": (
        "activation_checkpointing",
    ),
    "wb's loop does not use it": (
        "autotuning", "compile", "data_efficiency", "expert_parallel", "hybrid_engine", "pipeline",
        "tensor_parallel", "data_parallel_size",
    ),
    "wb writes its own metrics; see monitor.tensorboard and monitor.wandb": (
        "tensorboard", "wandb", "comet", "csv_monitor",
    ),
}  # fmt: skip
_COMPILED = ("lamb", "lion", "muon", "muadam", "muadamw", "musgd")


def _within(key: str, sections: Any) -> str | None:
    return next((section for section in sections if f"{key}.".startswith(f"{section}.")), None)


def _owned(config: ParsedConfig) -> dict[str, Any]:
    """The values of wb.yaml's own keys."""
    found = {
        own: config.given[key] for key, own in _RENAMED.items() if config.given.get(key) not in (None, AUTO)
    }
    if (steps := config[STEPS]) not in (None, AUTO):
        message = "wb works this out from train.batch_size, train.micro_batch_size and the ranks"
        if "train.micro_batch_size" in found and "train.batch_size" not in found:
            found["train.batch_size"] = found["train.micro_batch_size"] * steps
            message = f"train.batch_size is {found['train.batch_size']}, as on one rank: multiply it by yours"
        config.say("note", STEPS, message)
    dtype = model_dtype(config)
    if dtype == "fp32" and config["torch_autocast.enabled"] is True:
        dtype = dtype_at(config, "torch_autocast.dtype") or AUTO
        config.say("warning", "torch_autocast", f"became dtype: {dtype}, which also holds the weights in it")
    found["dtype"] = dtype
    if (stage := stage_of(config)) != AUTO:
        found["deepspeed.zero_stage"] = stage
    for what, lowest, offload in (("optimizer", 1, "optimizer"), ("param", 3, "all")):
        key, device = f"{ZERO}offload_{what}", offload_device(config, what)
        if device in ("cpu", "nvme") and found.get("deepspeed.zero_stage", 2) >= lowest:
            if what == "param" and "deepspeed.offload" not in found:
                config.say("warning", key, "wb offloads weights only along with the optimizer, so both are")
            if device == "nvme":
                config.say("warning", key, "wb offloads to host memory, not to NVMe")
            found["deepspeed.offload"] = offload
    name = config["scheduler.type"]
    if schedule := next((own for own, theirs in SCHEDULERS.items() if theirs == name), None):
        found["train.schedule"] = schedule
        config.say(
            "note", "scheduler.type", f"became train.schedule: {schedule}, with a linear warm-up from 0"
        )
    elif name not in (None, AUTO):
        config.say("warning", "scheduler.type", "left out: wb has no such schedule; see train.schedule")
    elif name is None and "train.lr" in found:
        message = "there is none, so DeepSpeed alone holds the rate, while wb warms it up and lowers it"
        config.say(
            "note", "scheduler", message, "To hold it, set train.schedule to constant and train.warmup to 0."
        )
    return found


def _rest(config: ParsedConfig, values: dict[str, Any], faults: dict[str, Finding]) -> dict[Key, Any]:
    """What goes into deepspeed.overrides."""
    unused = {key: why for why, sections in _UNUSED.items() for key in sections}
    if config["optimizer.type"] in _COMPILED or "optimizer.type" in faults:
        unused["optimizer"] = "wb uses AdamW in its place, with this rate and weight decay"
    for what in ("optimizer", "param"):
        if offload_device(config, what) != "cpu":
            unused[f"{ZERO}offload_{what}"] = "its device is not cpu"
    unused["scheduler"] = "the rate follows train.schedule and train.warmup"
    rest: dict[Key, Any] = {}
    said = set()
    for key, value in leaves(values):
        if key[0] == "bfloat16":
            key = ("bf16", *key[1:])
        name = dotted(key)
        if _within(name, [*faults, *_MOVED]) or name == "zero_optimization":
            continue
        if value == AUTO and name not in BY_HIDDEN_SIZE:
            continue
        if not (section := _within(name, unused)):
            rest[key] = value
        elif section not in said:
            said.add(section)
            level: Level = "note" if section == "scheduler" else "warning"
            config.say(level, name if section == "scheduler" else section, f"left out: {unused[section]}")
    return rest


def _overrides(owned: dict[str, Any], rest: dict[Key, Any]) -> list[Override]:
    pairs: list[tuple[Key, Any]] = [(tuple(key.split(".")), value) for key, value in owned.items()]
    pairs += [((*OVERRIDES, *key), value) for key, value in rest.items()]
    return [Override(key, value, FLAG, typed=False) for key, value in pairs]


def settings_from(path: Path) -> tuple[list[Override], list[Finding]]:
    """What wb.yaml owns moves to its keys, and the rest to deepspeed.overrides. Findings name all else."""
    file = check.read(path)
    config = check.check(file.values)
    useless = ("unknown key", NO_EFFECT)
    faults = {x.where: x for x in config.findings if x.level == "error" or x.message.startswith(useless)}
    if config["fp16.enabled"] is True and config["bf16.enabled"] is True:
        raise WorkbenchError(
            "fp16 and bf16 are both on",
            where=Place(file=str(path), line=file.line_of("fp16")),
            fix="Turn one off.",
        )
    if duplicates := [finding for finding in file.findings if finding.level == "error"]:
        raise WorkbenchError(duplicates[0].message, where=duplicates[0].place, fix=duplicates[0].fix)
    # Of ZeRO-0's fp16 and a batch that does not divide, wb makes a run that is right.
    for key in ("fp16.enabled", TOTAL):
        if config[key] != AUTO:
            faults.pop(key, None)
    config.given |= dict.fromkeys(faults.keys() & _RENAMED.keys(), AUTO)
    config.findings = [_left_out(fault) for fault in faults.values()]
    if automatic := [key for key in config.automatic if config.spelling[key] not in BY_HIDDEN_SIZE]:
        config.say("note", automatic[0], f'wb.yaml decides what is "auto" here ({len(automatic)} in all)')
    owned, rest = _owned(config), _rest(config, file.values, faults)
    if owned.get("train.steps", 1) < 1:
        del owned["train.steps"]
    while refused := _refused(path, owned, rest):
        for key, fault in refused.items():
            config.findings.append(_left_out(replace(fault, where=key)))
        rest = {key: value for key, value in rest.items() if not _within(dotted(key), refused)}
    file.findings.clear()
    return _overrides(owned, rest), check.placed(config.findings, file)


def _left_out(fault: Finding) -> Finding:
    return replace(fault, level="warning", message=f"left out: {fault.message}", fix="")


def _refused(path: Path, owned: dict[str, Any], rest: dict[Key, Any]) -> dict[str, Finding]:
    """The overrides that `wb train` would refuse, in either dtype that `auto` can become."""
    found = {}
    for dtype in ("bf16", "fp16") if owned["dtype"] == AUTO else (owned["dtype"],):
        project = build(path.parent, Document("", FILE_NAME), _overrides(owned | {"dtype": dtype}, rest))
        for finding in assemble(project, make_plan(project, Hardware())[0])[1]:
            key = finding.where.removeprefix(f"{dotted(OVERRIDES)}.")
            if finding.level == "error" and any(_within(dotted(own), [key]) for own in rest):
                found[key] = finding
    return found
