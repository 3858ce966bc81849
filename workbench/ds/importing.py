"""Turn an existing DeepSpeed config into the settings of a project, for `wb init --from-deepspeed`."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from workbench.config.document import Document, Key, dotted
from workbench.config.project import Override, build
from workbench.config.root import FILE_NAME
from workbench.config.schema import Settings
from workbench.ds.additions import OVERRIDES, key_in_json, leaves
from workbench.ds.lint import check
from workbench.ds.lint.json_file import ConfigFile
from workbench.ds.lint.parsed_config import (
    ACCUMULATION_STEPS,
    AUTO,
    HALF_MASTER_WEIGHTS,
    MICRO_BATCH,
    TOTAL_BATCH,
    UNKNOWN_KEY,
    ZERO,
    ParsedConfig,
)
from workbench.ds.lint.rules import NO_EFFECT
from workbench.ds.ownership import SCHEDULERS
from workbench.ds.plan import LOWEST_STAGE, make_plan
from workbench.ds.render import AUTO_FROM_HIDDEN_SIZE, assemble
from workbench.errors import WorkbenchError
from workbench.findings import Finding, Place
from workbench.hardware import Hardware

FLAG = "--from-deepspeed"
"""The flag that messages name as the origin of an imported setting."""

_RENAMED = {
    TOTAL_BATCH: "train.batch_size",
    MICRO_BATCH: "train.micro_batch_size",
    "gradient_clipping": "train.max_grad_norm",
    "optimizer.params.lr": "train.lr",
    "scheduler.params.warmup_max_lr": "train.lr",  # second, since in DeepSpeed it replaces the optimizer's
    "optimizer.params.weight_decay": "train.weight_decay",
    "scheduler.params.warmup_num_steps": "train.warmup",
    "scheduler.params.total_num_steps": "train.steps",
}
"""The keys whose value moves to a key of wb.yaml as it is."""
_DECIDED_BY_WB = (
    *_RENAMED, ACCUMULATION_STEPS, "fp16.enabled", "bf16.enabled", "torch_autocast", "scheduler.type",
    f"{ZERO}stage", f"{ZERO}cpu_offload", f"{ZERO}cpu_offload_param", "optimizer.params.torch_adam",
    f"{ZERO}offload_optimizer.device", f"{ZERO}offload_param.device",
)  # fmt: skip
"""The keys and sections that never become overrides, since wb writes them from its own settings."""
_UNSUPPORTED = {
    "it needs DeepSpeed's compiled optimizers, and wb uses torch's": (
        f"{ZERO}zenflow", f"{ZERO}reflow", f"{ZERO}offload_optimizer.super_offload",
        f"{ZERO}offload_optimizer.ratio",
    ),
    "wb keeps master weights and Adam's moments in fp32": (
        *HALF_MASTER_WEIGHTS, "bf16.bf16_optimizer_states",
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
"""For each reason to leave something out, the keys and sections that it applies to."""
_COMPILED_OPTIMIZERS = ("lamb", "lion", "muon", "muadam", "muadamw", "musgd")


def settings_from(path: Path) -> tuple[list[Override], list[Finding]]:
    """Translate a DeepSpeed JSON file into overrides of wb.yaml.

    A value that has a key in wb.yaml, such as the learning rate, moves to that key. The others go to
    `deepspeed.overrides` if wb can use them. The findings say what is left out, and whose meaning changes.
    """
    file = check.read(path)
    config = check.check(file.values)
    _refuse_if_ambiguous(config, file)

    rejected = _rejected_keys(config)
    config.findings = [_as_left_out(finding) for finding in rejected.values()]
    for key in rejected.keys() & _RENAMED.keys():
        config.given[key] = AUTO  # so that its value is not carried over
    auto_keys = [key for key in config.auto_keys if config.spelling[key] not in AUTO_FROM_HIDDEN_SIZE]
    if auto_keys:
        config.report("note", auto_keys[0], f'wb.yaml decides what is "auto" here ({len(auto_keys)} in all)')

    settings = _own_settings(config)
    extras = _extra_values(config, file.values, rejected)
    # Leaving one key out can make another invalid, so check again until nothing is refused.
    while refused := _refused_by_training(path, settings, extras):
        config.findings += [_as_left_out(replace(finding, where=key)) for key, finding in refused.items()]
        extras = {key: value for key, value in extras.items() if not _enclosing(dotted(key), refused)}
    return _as_overrides(settings, extras), check.by_line(check.placed(config.findings, file))


def _refuse_if_ambiguous(config: ParsedConfig, file: ConfigFile) -> None:
    """Raise if the file has two meanings: both 16-bit dtypes, or a key that is written twice."""
    if config.is_on("fp16.enabled") and config.is_on("bf16.enabled"):
        place = Place(file=file.name, line=file.line_of("fp16"))
        raise WorkbenchError("fp16 and bf16 are both on", where=place, fix="Turn one off.")
    for finding in file.findings:
        if finding.level == "error":
            raise WorkbenchError.of(finding)


def _rejected_keys(config: ParsedConfig) -> dict[str, Finding]:
    """Return the keys that are wrong, unknown or without effect, each with the finding that says so."""
    rejected = {
        finding.where: finding
        for finding in config.findings
        if finding.level == "error" or finding.code in (UNKNOWN_KEY, NO_EFFECT)
    }
    # Two errors apply to DeepSpeed alone and not to wb: fp16 at ZeRO stage 0, and a total batch size that is
    # no multiple of the micro-batch size. So these keys are kept, unless the value itself is invalid, which
    # `config` shows by giving AUTO for it.
    for key in ("fp16.enabled", TOTAL_BATCH):
        if config[key] != AUTO:
            rejected.pop(key, None)
    return rejected


def _as_left_out(finding: Finding) -> Finding:
    return Finding.at("warning", finding.place, f"left out: {finding.message}")


def _own_settings(config: ParsedConfig) -> dict[str, Any]:
    """Return the values for wb.yaml's own keys, by dotted key, and report each change of meaning."""
    settings = {}
    for key, setting in _RENAMED.items():
        if config.given.get(key) not in (None, AUTO):
            settings[setting] = config.given[key]
    _drop_unusable_steps(config, settings)
    _import_accumulation(config, settings)
    _import_dtype(config, settings)
    _import_sharding(config, settings)
    _import_schedule(config, settings)
    return settings


def _drop_unusable_steps(config: ParsedConfig, settings: dict[str, Any]) -> None:
    # keys.json gives total_num_steps no type, since it has no default to take one from.
    steps = settings.get("train.steps", 1)
    if not isinstance(steps, int | float):
        config.report("warning", "scheduler.params.total_num_steps", "left out: should be a whole number")
        del settings["train.steps"]
    elif steps < 1:  # configs hold 0 or -1 here for a training script to overwrite
        del settings["train.steps"]


def _import_accumulation(config: ParsedConfig, settings: dict[str, Any]) -> None:
    steps = config[ACCUMULATION_STEPS]
    if steps in (None, AUTO):
        return
    message = "wb works this out from train.batch_size, train.micro_batch_size and the ranks"
    if "train.micro_batch_size" in settings and "train.batch_size" not in settings:
        batch_size = settings["train.micro_batch_size"] * steps
        settings["train.batch_size"] = batch_size
        message = f"train.batch_size is {batch_size}, as on one rank: multiply it by yours"
    config.report("note", ACCUMULATION_STEPS, message)


def _import_dtype(config: ParsedConfig, settings: dict[str, Any]) -> None:
    dtype = config.model_dtype
    if dtype == "fp32" and config.is_on("torch_autocast.enabled"):
        dtype = config.dtype_at("torch_autocast.dtype") or AUTO
        config.report(
            "warning", "torch_autocast", f"became dtype: {dtype}, which also holds the weights in it"
        )
    settings["dtype"] = dtype


def _import_sharding(config: ParsedConfig, settings: dict[str, Any]) -> None:
    if config.zero_stage != AUTO:
        settings["deepspeed.zero_stage"] = config.zero_stage
    stage = settings.get("deepspeed.zero_stage", Settings().deepspeed.zero_stage)
    for what, offload in (("optimizer", "optimizer"), ("param", "all")):
        key = f"{ZERO}offload_{what}"
        device = config.offload_device(what)
        if device not in ("cpu", "nvme") or stage < LOWEST_STAGE[offload]:
            continue
        if what == "param" and "deepspeed.offload" not in settings:
            config.report("warning", key, "wb offloads weights only along with the optimizer, so both are")
        if device == "nvme":
            config.report("warning", key, "wb offloads to host memory, not to NVMe")
        settings["deepspeed.offload"] = offload


def _import_schedule(config: ParsedConfig, settings: dict[str, Any]) -> None:
    scheduler = config["scheduler.type"]
    schedule = {theirs: ours for ours, theirs in SCHEDULERS.items()}.get(scheduler)
    if schedule:
        settings["train.schedule"] = schedule
        message = f"became train.schedule: {schedule}, with a linear warm-up from 0"
        config.report("note", "scheduler.type", message)
    elif scheduler not in (None, AUTO):
        config.report("warning", "scheduler.type", "left out: wb has no such schedule; see train.schedule")
    elif scheduler is None and "train.lr" in settings:
        message = (
            "there is none, so DeepSpeed alone holds the learning rate, while wb warms it up and lowers it"
        )
        fix = "To hold it, set train.schedule to constant and train.warmup to 0."
        config.report("note", "scheduler", message, fix)


def _extra_values(
    config: ParsedConfig, values: dict[str, Any], rejected: dict[str, Finding]
) -> dict[Key, Any]:
    """Return what goes into `deepspeed.overrides`, and report once on each section that is left out."""
    reasons = _reasons_to_leave_out(config, rejected)
    extras: dict[Key, Any] = {}
    reported = set()
    for key, value in leaves(values):
        name = dotted(key)
        # As a leaf, `zero_optimization` is the old way to write the stage: true or false.
        if _enclosing(name, [*rejected, *_DECIDED_BY_WB]) or name == "zero_optimization":
            continue
        if value == AUTO and name not in AUTO_FROM_HIDDEN_SIZE:
            continue
        section = _enclosing(name, reasons)
        if section is None:
            extras[key] = value
        elif section not in reported:
            reported.add(section)
            message = f"left out: {reasons[section]}"
            if section == "scheduler":  # most of it has moved to wb.yaml, so name the key that has not
                config.report("note", name, message)
            else:
                config.report("warning", section, message)
    return extras


def _reasons_to_leave_out(config: ParsedConfig, rejected: dict[str, Finding]) -> dict[str, str]:
    """Return the valid keys and sections that wb cannot use, each with the reason."""
    reasons = {key: reason for reason, sections in _UNSUPPORTED.items() for key in sections}
    if config["optimizer.type"] in _COMPILED_OPTIMIZERS or "optimizer.type" in rejected:
        reasons["optimizer"] = "wb uses AdamW in its place, with this learning rate and weight decay"
    for what in ("optimizer", "param"):
        if config.offload_device(what) != "cpu":
            reasons[f"{ZERO}offload_{what}"] = "its device is not cpu"
    reasons["scheduler"] = "the learning rate follows train.schedule and train.warmup"
    return reasons


def _refused_by_training(path: Path, settings: dict[str, Any], extras: dict[Key, Any]) -> dict[str, Finding]:
    """Return the keys and sections of `extras` that `wb train` would refuse, each with its error."""
    dtypes = [settings["dtype"]]
    if settings["dtype"] == AUTO:
        dtypes = ["bf16", "fp16"]  # the project has to be valid on a machine that picks either
    refused = {}
    for dtype in dtypes:
        overrides = _as_overrides(settings | {"dtype": dtype}, extras)
        project = build(path.parent, Document("", FILE_NAME), overrides)
        plan, _ = make_plan(project, Hardware())
        _, findings = assemble(project, plan)
        for finding in findings:
            key = key_in_json(finding)
            if finding.level == "error" and any(_enclosing(dotted(extra), [key]) for extra in extras):
                refused[key] = finding
    return refused


def _as_overrides(settings: dict[str, Any], extras: dict[Key, Any]) -> list[Override]:
    values: dict[Key, Any] = {tuple(key.split(".")): value for key, value in settings.items()}
    values |= {(*OVERRIDES, *key): value for key, value in extras.items()}
    return [Override(key, value, FLAG, typed=False) for key, value in values.items()]


def _enclosing(key: str, sections: Iterable[str]) -> str | None:
    """Return the first of the dotted `sections` that is `key` or contains it, if any."""
    for section in sections:
        if key == section or key.startswith(f"{section}."):
            return section
    return None
