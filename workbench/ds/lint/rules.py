"""Rules on batch sizes, precision, ZeRO stages and deprecated keys: valid values that do not go together.

Each rule adds its findings to the `ParsedConfig` that it is given.
"""

import math

from workbench.ds.lint import keys
from workbench.ds.lint.parsed_config import (
    ACCUMULATION_STEPS,
    AUTO,
    HALF_MASTER_WEIGHTS,
    MICRO_BATCH,
    TOTAL_BATCH,
    ZERO,
    ParsedConfig,
)
from workbench.findings import Level

NO_EFFECT = "deepspeed-no-effect"
"""The code of a finding on a key that DeepSpeed does not read at the config's ZeRO stage."""
SAVES_NO_WEIGHTS = "deepspeed-saves-no-weights"
"""The code of the warning that ZeRO-3 is not set to gather the weights when it saves a model."""

_READ_ONLY_AT_STAGES = {
    (3,): [
        "offload_param", "cpu_offload_param", "sub_group_size", "leaf_module", "memory_efficient_linear",
        "zero_hpz_partition_size", "zero_quantized_weights", "zero_quantized_nontrainable_weights",
        "zero_quantized_gradients", "stage3_gather_fp16_weights_on_model_save",
        # The keys that have a second name, which starts with `stage3_`.
        *(spec["same_as"] for spec in keys.children("zero_optimization").values() if "same_as" in spec),
    ],
    (1, 2): ["allgather_bucket_size", "allgather_partitions", "round_robin_gradients", "parameter_alignment"],
    (1, 2, 3): [
        "offload_optimizer", "cpu_offload", "reduce_bucket_size", "reduce_scatter", "overlap_comm",
        "contiguous_gradients", "zenflow",
    ],
}  # fmt: skip
"""The keys of `zero_optimization` that DeepSpeed reads at some stages only, by those stages."""
_TRAINING_KEYS = (
    "optimizer", "scheduler", TOTAL_BATCH, ACCUMULATION_STEPS, "gradient_clipping", "fp16.loss_scale",
    "fp16.initial_scale_power",
)  # fmt: skip
"""A config that sets none of these may be meant for inference only."""


def check_batch_sizes(config: ParsedConfig, world_size: int | None) -> None:
    """Check that the total batch size is the micro-batch size x the accumulation steps x the ranks.

    DeepSpeed works out a factor that is left out, so the total then only has to be a multiple of the others.
    The same holds if `world_size` is unknown.
    """
    total = config[TOTAL_BATCH]
    if total is None and config[MICRO_BATCH] is None:
        fix = f'Add {MICRO_BATCH}; under Hugging Face it can be "auto".'
        config.report("error", TOTAL_BATCH, f"DeepSpeed needs this or {MICRO_BATCH}", fix)
    if total in (None, AUTO):
        return
    factors = {
        key: config[key] for key in (MICRO_BATCH, ACCUMULATION_STEPS) if config[key] not in (None, AUTO)
    }
    has_both_factors = len(factors) == 2
    if world_size:
        factors["ranks"] = _data_parallel_ranks(config, world_size)
    product = math.prod(factors.values())
    formula = " x ".join(f"{factor} ({name})" for name, factor in factors.items())
    if has_both_factors and world_size and total != product:
        fix = f"Set it to {product}, or leave out one of the three, and DeepSpeed works it out."
        config.report("error", TOTAL_BATCH, f"is {total}, but {formula} is {product}", fix)
    elif total % product:
        below = total - total % product
        multiples = " or ".join(str(size) for size in (below, below + product) if size)
        config.report("error", TOTAL_BATCH, f"is {total}, which is no multiple of {formula}. Use {multiples}")
    elif has_both_factors and total != product:
        ranks = total // product
        message = f"multiplies out on {ranks} data-parallel ranks only: on any other number it is refused"
        config.report("warning", TOTAL_BATCH, message, "Say how many there are with --nproc.")


def _data_parallel_ranks(config: ParsedConfig, world_size: int) -> int:
    """Count the ranks that get different examples. A sequence- or tensor-parallel group counts as one."""
    ranks = world_size
    for group_size in (config["sequence_parallel_size"], config["tensor_parallel.autotp_size"]):
        if isinstance(group_size, int) and group_size > 1 and ranks % group_size == 0:
            ranks //= group_size
    return ranks


def check_precision(config: ParsedConfig) -> None:
    """Check the dtypes and loss scaling, above all for what trains wrongly without any error."""
    _check_dtype_and_stage(config)
    _check_data_types(config)
    _check_loss_scale(config)
    _check_master_weights(config)


def _check_dtype_and_stage(config: ParsedConfig) -> None:
    stage = config.zero_stage
    dtype = config.model_dtype
    may_be_fp16 = config["fp16.enabled"] and dtype != "bf16"  # it is on, or "auto"
    if config.is_on("fp16.enabled") and config.is_on("bf16.enabled"):
        fix = "Turn one off; bf16 cannot overflow as fp16 does."
        config.report("error", "fp16.enabled", "fp16 and bf16 are both on", fix)
    elif may_be_fp16 and stage == 0 and config["fp16.loss_scale"] != 1:
        # It is only a warning if fp16 is "auto", or if the config may be meant for inference.
        is_certain = dtype == "fp16" and any(key in config.given for key in _TRAINING_KEYS)
        message = (
            "training in fp16 at ZeRO stage 0 is silently wrong: the gradients are divided by a loss scale "
            "that was never applied"
        )
        fix = "Set zero_optimization.stage to 1, which computes the right update."
        config.report("error" if is_certain else "warning", "fp16.enabled", message, fix)
    if dtype == "fp32" and stage == 0:
        message = "in fp32, stage 0 lets a non-finite gradient into the weights and reports no gradient norm"
        fix = "Stage 1 computes the same update without these defects."
        config.report("note", f"{ZERO}stage", message, fix)
    autocasts = config.is_on("torch_autocast.enabled")
    if autocasts and config.dtype_at("torch_autocast.dtype") == "fp16" and stage in (1, 2, 3):
        message = "float16 autocast under ZeRO is silently wrong: the gradient norm stays scaled"
        config.report("error", "torch_autocast.dtype", message, "Use bfloat16, or fp16.enabled.")
    if config["bf16.check_grad_overflow"] is False:
        message = "one non-finite gradient will turn the weights into NaN"
        config.report("warning", "bf16.check_grad_overflow", message, "Set it to true.")


def _check_data_types(config: ParsedConfig) -> None:
    dtype = config.model_dtype
    if dtype == AUTO:
        return
    weights = config.dtype_at("data_types.param_dtype")
    if weights and weights != dtype:
        message = f"is {weights}, and differs from the model's dtype, {dtype}"
        config.report("error", "data_types.param_dtype", message, "Remove it.")
    gradients = config.dtype_at("data_types.grad_accum_dtype")
    if gradients and gradients != dtype and config.zero_stage == 0:
        message = f"is {gradients}, and at ZeRO stage 0 must be the model's dtype, {dtype}"
        fix = "Remove it, or set zero_optimization.stage to 1."
        config.report("error", "data_types.grad_accum_dtype", message, fix)


def _check_loss_scale(config: ParsedConfig) -> None:
    is_dynamic = config["fp16.enabled"] and config["fp16.loss_scale"] == 0
    if not is_dynamic:
        return
    for key in ("fp16.loss_scale_window", "fp16.min_loss_scale"):
        if config[key] != AUTO and config[key] <= 0:
            config.report("error", key, f"is {config[key]}, but a dynamic loss scale needs it above 0")


def _check_master_weights(config: ParsedConfig) -> None:
    for key in HALF_MASTER_WEIGHTS:
        if config.is_on(key) and config.zero_stage == 0:
            config.report("error", key, "needs ZeRO stage 1, 2 or 3", "Set zero_optimization.stage.")
    key = "bf16.bf16_optimizer_states"
    if config.is_on(key) and not config.is_on("bf16.bf16_master_weights_and_grads"):
        config.report("error", key, "needs bf16_master_weights_and_grads", "Turn that on too.")


def check_zero_stage(config: ParsedConfig) -> None:
    """Find the keys that have no effect at the config's ZeRO stage, and a ZeRO-3 that saves no weights."""
    stage = config.zero_stage
    if not isinstance(stage, int):
        return
    for stages, names in _READ_ONLY_AT_STAGES.items():
        if stage in stages:
            continue
        # A key that only higher ZeRO stages read suggests that the config's stage is a mistake, and so is a
        # warning. A key of a lower stage is probably a harmless leftover.
        level: Level = "warning" if stage < min(stages) else "note"
        fix = f"Remove it, or use stage {' or '.join(map(str, stages))}."
        for name in names:
            if ZERO + name in config.given and not _is_disabled_offload(config, name):
                config.report(level, ZERO + name, f"has no effect at ZeRO stage {stage}", fix, code=NO_EFFECT)
    if stage == 3:
        _check_saves_weights(config)


def _is_disabled_offload(config: ParsedConfig, name: str) -> bool:
    """Say whether a key of `zero_optimization` is about an offload that is off, and so misleads nobody."""
    if "offload" not in name:
        return False
    return config.offload_device("param" if "param" in name else "optimizer") == "none"


def _check_saves_weights(config: ParsedConfig) -> None:
    key = f"{ZERO}gather_16bit_weights_on_model_save"
    if config[key] or config[f"{ZERO}stage3_gather_fp16_weights_on_model_save"]:
        return
    # If the file lacks the key, name it as DeepSpeed's documentation does.
    config.spelling.setdefault(key, f"{ZERO}stage3_gather_16bit_weights_on_model_save")
    message = (
        "is not on, so ZeRO-3 will save no weights: save_16bit_model writes nothing, and save_pretrained "
        "writes empty tensors"
    )
    fix = "Set it to true, or run zero_to_fp32.py on a checkpoint afterwards."
    config.report("warning", key, message, fix, code=SAVES_NO_WEIGHTS)


def check_deprecated(config: ParsedConfig) -> None:
    """Note each deprecated key. It is an error if the key that replaces it is set too."""
    for key, value in config.given.items():
        new_name = keys.spec_of(key).get("replaced_by")
        if new_name is None or value == AUTO:
            continue
        new_key = f"{key.rpartition('.')[0]}.{new_name}"
        if new_key in config.given and new_key not in config.auto_keys:
            message = f"is the old name of {config.spelling[new_key]}, which is set too"
            config.report("error", key, message, "Keep one.")
        else:
            config.report("note", key, "deprecated", f"Use {new_name}." if new_name else "Remove it.")
