"""Rules on combinations of keys that DeepSpeed refuses, most of them only after it has loaded the model."""

import math
from collections.abc import Iterator

from workbench.ds.lint.parsed_config import AUTO, HALF_MASTER_WEIGHTS, ZERO, ParsedConfig

_OPTIMIZERS_TESTED_WITH_ZERO = ("adam", "adamw", "adagrad", "lion", "muon")
_DEFAULT_WARMUP_MAX_LR = 1e-3
"""The peak learning rate of WarmupDecayLR, if its params give none."""

_Refusals = Iterator[tuple[str, str]]
"""For each combination that DeepSpeed would refuse, the key to blame and the reason."""


def check_engine(config: ParsedConfig) -> None:
    """Report what DeepSpeed's engine would refuse as errors, and warn of a scheduler that misleads."""
    for rule in (_reduce_scatter, _zero_stage, _zero_features, _reflow, _optimizer, _batching, _quantization):
        for key, reason in rule(config):
            config.report("error", key, reason)
    _check_scheduler(config)


def _offloads_optimizer(config: ParsedConfig) -> bool:
    return config.offload_device("optimizer") in ("cpu", "nvme")


def _offloads_in_part(config: ParsedConfig) -> bool:
    return config.number(f"{ZERO}offload_optimizer.ratio", 1) < 1


def _uses_zenflow_or_deepcompile(config: ParsedConfig) -> bool:
    return isinstance(config[f"{ZERO}zenflow"], dict) or config.is_on("compile.deepcompile")


def _reduce_scatter(config: ParsedConfig) -> _Refusals:
    if config.zero_stage not in (2, 3) or not config.is_on(f"{ZERO}reduce_scatter"):
        return
    reason = f"cannot be combined with {ZERO}reduce_scatter, which is on at stages 2 and 3 unless turned off"
    if config["gradient_allreduce_op"] == "mean":
        if config.is_on("prescale_gradients"):
            yield "prescale_gradients", reason
        if config.number("gradient_predivide_factor", 1) != 1:
            yield "gradient_predivide_factor", reason
    if config.zero_stage == 3 and config["optimizer.type"] == "muon":
        yield "optimizer.type", f"at stage 3, Muon {reason}"


def _zero_stage(config: ParsedConfig) -> _Refusals:
    stage = config.zero_stage
    if stage in (1, 2) and config.number(f"{ZERO}allgather_bucket_size", 0) % 2:
        yield f"{ZERO}allgather_bucket_size", "should be even"
    if stage != 0 and config.is_on(f"{ZERO}legacy_stage1"):
        yield f"{ZERO}legacy_stage1", "DeepSpeed no longer has that implementation"
    if stage != 3 and _offloads_in_part(config):
        yield f"{ZERO}offload_optimizer.ratio", "a partial offload needs ZeRO stage 3"
    for what in ("optimizer", "param"):
        section = f"{ZERO}offload_{what}"
        if stage == 3 and config.offload_device(what) == "nvme" and not config[f"{section}.nvme_path"]:
            yield f"{section}.device", "nvme needs an nvme_path beside it"


def _zero_features(config: ParsedConfig) -> _Refusals:
    stage = config.zero_stage
    clips = config.number("gradient_clipping", 0) > 0
    needs_grad_norm = stage not in (1, 2) or clips or _offloads_optimizer(config)
    if config[f"{ZERO}compute_grad_norm"] is False and needs_grad_norm:
        reason = "can be false only at stage 1 or 2, with gradient_clipping 0 and no offload"
        yield f"{ZERO}compute_grad_norm", reason
    if config["gradient_allreduce_op"] == "sum" and (stage == 3 or _uses_zenflow_or_deepcompile(config)):
        yield "gradient_allreduce_op", "sum works with none of ZeRO stage 3, ZenFlow and DeepCompile"
    is_unmanaged = config["managed_gradient_accumulation"] is False
    if is_unmanaged and stage in (0, 1) and config.is_on(f"{ZERO}overlap_comm"):
        yield "managed_gradient_accumulation", "can be false with overlap_comm only from stage 2 up"
    if config.number(f"{ZERO}zenflow.update_interval", 1) < 1:
        yield f"{ZERO}zenflow.update_interval", "should be at least 1"


def _reflow(config: ParsedConfig) -> _Refusals:
    key = f"{ZERO}reflow"
    if not isinstance(config[key], dict):
        return
    is_fully_offloaded = (
        config.zero_stage == 3 and _offloads_optimizer(config) and not _offloads_in_part(config)
    )
    dtype = config.model_dtype
    gradients_match = dtype == AUTO or config.dtype_at("data_types.grad_accum_dtype") in (None, dtype)
    if not is_fully_offloaded or dtype == "fp32" or not gradients_match:
        yield key, "needs stage 3, a whole optimizer offload, and 16-bit weights and gradients"
    if any(config.is_on(switch) for switch in HALF_MASTER_WEIGHTS):
        yield key, "needs fp32 master weights"
    if (
        _uses_zenflow_or_deepcompile(config)
        or config["optimizer.type"] == "muon"
        or config.is_on("torch_autocast.enabled")
        or config.is_on(f"{ZERO}offload_optimizer.super_offload")
    ):
        yield key, "works with none of ZenFlow, DeepCompile, Muon, autocast and super_offload"


def _optimizer(config: ParsedConfig) -> _Refusals:
    name = config["optimizer.type"]
    is_untested = name not in (*_OPTIMIZERS_TESTED_WITH_ZERO, None, AUTO) and config.zero_stage in (1, 2, 3)
    is_already_reported = any(finding.where == "optimizer.type" for finding in config.findings)
    if is_untested and not is_already_reported and not config["zero_allow_untested_optimizer"]:
        yield "optimizer.type", f"under ZeRO, {name} needs zero_allow_untested_optimizer: true"
    if name == "lamb" and config.number("fp16.loss_scale", 0):
        yield "fp16.loss_scale", "LAMB needs 0, a dynamic scale"
    for key in ("optimizer.params.lr", "optimizer.params.eps", "optimizer.params.weight_decay"):
        if config.number(key, 0) < 0:
            yield key, "should be at least 0"
    betas = config["optimizer.params.betas"]
    if isinstance(betas, list):
        are_in_range = all(type(beta) in (int, float) and 0 <= beta < 1 for beta in betas)
        if len(betas) != 2 or not are_in_range:
            yield "optimizer.params.betas", "should be two numbers, from 0 to just below 1"
    warmup_steps = config.number("scheduler.params.warmup_num_steps", 1)
    if warmup_steps < 1 or warmup_steps % 1:
        reason = "should be a whole number above 0: DeepSpeed has no warm-up of zero"
        yield "scheduler.params.warmup_num_steps", reason


def _batching(config: ParsedConfig) -> _Refusals:
    for name, needed in (("curriculum_learning", "curriculum_metrics"), ("dynamic_batching", "max_tokens")):
        section = f"data_efficiency.data_sampling.{name}"
        if config.is_on(f"{section}.enabled") and not config[f"{section}.{needed}"]:
            yield f"{section}.enabled", f"needs {needed}"


def _quantization(config: ParsedConfig) -> _Refusals:
    for matmul in ("forward", "dx", "dw"):  # a linear layer's output, input gradient and weight gradient
        section = f"quantization.subchannel.{matmul}"
        block_key = f"{section}.block_size"
        hadamard_size = int(config.number(f"{section}.hadamard_size", 0))
        is_power_of_two = hadamard_size >= 2 and hadamard_size.bit_count() == 1
        fits_block = config[block_key] == AUTO or hadamard_size <= config.number(block_key, 0)
        if hadamard_size and not (is_power_of_two and fits_block):
            yield f"{section}.hadamard_size", "should be 0, or a power of two from 2 to block_size"
        if config[block_key] == 0 and config[f"{section}.format"] == "int8":
            yield block_key, "int8 needs one"


def _check_scheduler(config: ParsedConfig) -> None:
    key = "scheduler.params.total_num_steps"
    if config.number(key, math.inf) <= config.number("scheduler.params.warmup_num_steps", 0):
        message = f"is {config[key]}, so the learning rate has no steps to fall over once the warm-up ends"
        config.report("warning", key, message, "Set it to the run's length.")
    optimizer_lr = config.number("optimizer.params.lr", 0)
    peak_lr = config.number("scheduler.params.warmup_max_lr", 0)
    if config["scheduler.type"] == "WarmupDecayLR" and "scheduler.params.warmup_max_lr" not in config.given:
        peak_lr = _DEFAULT_WARMUP_MAX_LR
    if optimizer_lr and peak_lr and optimizer_lr != peak_lr:
        message = f"is {optimizer_lr:g}, but the scheduler's warmup_max_lr, {peak_lr:g}, replaces it"
        config.report("warning", "optimizer.params.lr", message, "Give both the same value.")
