"""Combinations that DeepSpeed refuses, most of them only after the model is loaded."""

from collections.abc import Iterator
from typing import Any

from workbench.ds.lint.reading import AUTO, ParsedConfig
from workbench.ds.lint.rules import ZERO, dtype_at, model_dtype, offload_device, stage_of

_TESTED_WITH_ZERO = ("adam", "adamw", "adagrad", "lion", "muon")

Rule = tuple[str, Any, str]
"""The key to blame, whether it is refused, and why."""


def _number(config: ParsedConfig, key: str, otherwise: float) -> float:
    return config[key] if type(config[key]) in (int, float) else otherwise


def _sharding(config: ParsedConfig) -> Iterator[Rule]:
    stage, optimizer = stage_of(config), config["optimizer.type"]
    scatters = stage in (2, 3) and config[f"{ZERO}reduce_scatter"] is True
    averages = config["gradient_allreduce_op"] == "mean"
    scatter = f"cannot be combined with {ZERO}reduce_scatter, which is on at stages 2 and 3 unless turned off"
    yield "prescale_gradients", scatters and averages and config["prescale_gradients"] is True, scatter
    key = "gradient_predivide_factor"
    yield key, scatters and averages and _number(config, key, 1) != 1, scatter
    yield "optimizer.type", scatters and stage == 3 and optimizer == "muon", f"at stage 3, Muon {scatter}"
    key = f"{ZERO}allgather_bucket_size"
    yield key, stage in (1, 2) and _number(config, key, 0) % 2, "should be even"
    key = f"{ZERO}legacy_stage1"
    yield key, stage != 0 and config[key] is True, "DeepSpeed no longer has that implementation"
    key = f"{ZERO}offload_optimizer.ratio"
    yield key, stage != 3 and _number(config, key, 1) < 1, "a partial offload needs ZeRO stage 3"
    for what in ("optimizer", "param"):
        lacks_path = offload_device(config, what) == "nvme" and not config[f"{ZERO}offload_{what}.nvme_path"]
        yield f"{ZERO}offload_{what}.device", stage == 3 and lacks_path, "nvme needs an nvme_path beside it"
    key, offloads = f"{ZERO}compute_grad_norm", offload_device(config, "optimizer") in ("cpu", "nvme")
    is_needed = stage not in (1, 2) or _number(config, "gradient_clipping", 0) > 0 or offloads
    why = "can be false only at stage 1 or 2, with gradient_clipping 0 and no offload"
    yield key, config[key] is False and is_needed, why
    extras = isinstance(config[f"{ZERO}zenflow"], dict) or config["compile.deepcompile"] is True
    why = "sum works with none of ZeRO stage 3, ZenFlow and DeepCompile"
    yield "gradient_allreduce_op", config["gradient_allreduce_op"] == "sum" and (stage == 3 or extras), why
    key = "managed_gradient_accumulation"
    overlaps = stage in (0, 1) and config[f"{ZERO}overlap_comm"] is True
    yield key, config[key] is False and overlaps, "can be false with overlap_comm only from stage 2 up"
    key = f"{ZERO}zenflow.update_interval"
    yield key, _number(config, key, 1) < 1, "should be at least 1"
    if isinstance(config[f"{ZERO}reflow"], dict):
        dtype = model_dtype(config)
        lacks = stage != 3 or not offloads or _number(config, f"{ZERO}offload_optimizer.ratio", 1) < 1
        sums = dtype_at(config, "data_types.grad_accum_dtype")
        lacks = lacks or dtype == "fp32" or (dtype != AUTO and sums not in (None, dtype))
        yield (
            f"{ZERO}reflow",
            lacks,
            "needs stage 3, a whole optimizer offload, and 16-bit weights and gradients",
        )
        rivals = extras or optimizer == "muon" or config["torch_autocast.enabled"] is True
        masters = ("fp16.fp16_master_weights_and_grads", "bf16.bf16_master_weights_and_grads")
        yield f"{ZERO}reflow", any(config[key] is True for key in masters), "needs fp32 master weights"
        rivals = rivals or config[f"{ZERO}offload_optimizer.super_offload"] is True
        yield (
            f"{ZERO}reflow",
            rivals,
            "works with none of ZenFlow, DeepCompile, Muon, autocast and super_offload",
        )


def _optimizer(config: ParsedConfig) -> Iterator[Rule]:
    name = config["optimizer.type"]
    is_untested = name not in (*_TESTED_WITH_ZERO, None, AUTO) and stage_of(config) in (1, 2, 3)
    is_known = not any(finding.where == "optimizer.type" for finding in config.findings)
    why = f"under ZeRO, {name} needs zero_allow_untested_optimizer: true"
    yield "optimizer.type", is_untested and is_known and not config["zero_allow_untested_optimizer"], why
    yield (
        "fp16.loss_scale",
        name == "lamb" and _number(config, "fp16.loss_scale", 0),
        "LAMB needs 0, a dynamic scale",
    )
    for key in ("optimizer.params.lr", "optimizer.params.eps", "optimizer.params.weight_decay"):
        yield key, _number(config, key, 0) < 0, "should be at least 0"
    betas = config["optimizer.params.betas"]
    if isinstance(betas, list):
        are_shares = len(betas) == 2 and all(type(beta) in (int, float) and 0 <= beta < 1 for beta in betas)
        yield "optimizer.params.betas", not are_shares, "should be two numbers, from 0 to just below 1"
    key = "scheduler.params.warmup_num_steps"
    steps = _number(config, key, 1)
    yield key, steps < 1 or steps % 1, "should be a whole number above 0: DeepSpeed has no warm-up of zero"


def _extras(config: ParsedConfig) -> Iterator[Rule]:
    for name, needed in (("curriculum_learning", "curriculum_metrics"), ("dynamic_batching", "max_tokens")):
        at = f"data_efficiency.data_sampling.{name}."
        yield f"{at}enabled", config[f"{at}enabled"] is True and not config[at + needed], f"needs {needed}"
    for product in ("forward", "dx", "dw"):
        at = f"quantization.subchannel.{product}."
        block, size = (int(_number(config, at + name, 0)) for name in ("block_size", "hadamard_size"))
        fits = size >= 2 and size.bit_count() == 1 and (size <= block or config[f"{at}block_size"] == AUTO)
        yield f"{at}hadamard_size", size and not fits, "should be 0, or a power of two from 2 to block_size"
        yield (
            f"{at}block_size",
            config[f"{at}block_size"] == 0 and config[f"{at}format"] == "int8",
            "int8 needs one",
        )


def check_engine(config: ParsedConfig) -> None:
    for key, is_refused, why in [*_sharding(config), *_optimizer(config), *_extras(config)]:
        if is_refused:
            config.say("error", key, why)
    key = "scheduler.params.total_num_steps"
    if _number(config, key, float("inf")) <= _number(config, "scheduler.params.warmup_num_steps", 0):
        message = f"is {config[key]}, so the rate has no steps to fall over once the warm-up ends"
        config.say("warning", key, message, "Set it to the run's length.")
    rate, peak = (
        _number(config, key, 0) for key in ("optimizer.params.lr", "scheduler.params.warmup_max_lr")
    )
    if config["scheduler.type"] == "WarmupDecayLR" and "scheduler.params.warmup_max_lr" not in config.given:
        peak = 1e-3
    if rate and peak and rate != peak:
        message = f"is {rate:g}, but the scheduler's warmup_max_lr, {peak:g}, replaces it"
        config.say("warning", "optimizer.params.lr", message, "Give both the same value.")
