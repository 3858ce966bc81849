"""Settings that are right on their own and wrong together."""

from workbench.ds.lint import keys
from workbench.ds.lint.reading import AUTO, ParsedConfig
from workbench.findings import Level

ZERO = "zero_optimization."
SAVES_NOTHING = "is not on, so ZeRO-3 will save no weights"
NO_EFFECT = "has no effect at ZeRO stage"
_ONLY_AT = {
    (3,): [
        "offload_param", "cpu_offload_param", "sub_group_size", "leaf_module", "memory_efficient_linear",
        "zero_hpz_partition_size", "zero_quantized_weights", "zero_quantized_nontrainable_weights",
        "zero_quantized_gradients", "stage3_gather_fp16_weights_on_model_save",
        *(spec["same_as"] for spec in keys.children(ZERO[:-1]).values() if "same_as" in spec),
    ],
    (1, 2): ["allgather_bucket_size", "allgather_partitions", "round_robin_gradients", "parameter_alignment"],
    (1, 2, 3): [
        "offload_optimizer", "cpu_offload", "reduce_bucket_size", "reduce_scatter", "overlap_comm",
        "contiguous_gradients", "zenflow",
    ],
}  # fmt: skip
_TRAINING = ("optimizer", "scheduler", "train_batch_size", "gradient_accumulation_steps", "gradient_clipping",
             "fp16.loss_scale", "fp16.initial_scale_power")  # fmt: skip
_SPELLINGS = {"float16": "fp16", "half": "fp16", "float32": "fp32", "float": "fp32", "bfloat16": "bf16"}


def stage_of(config: ParsedConfig) -> int | str:
    block = config["zero_optimization"]
    return int(block) if isinstance(block, bool) else AUTO if block == AUTO else config[f"{ZERO}stage"]


def dtype_at(config: ParsedConfig, key: str) -> str | None:
    name = config[key] and config[key].removeprefix("torch.")
    return None if name == AUTO else _SPELLINGS.get(name, name)


def model_dtype(config: ParsedConfig) -> str:
    flags = {name: config[f"{name}.enabled"] for name in ("bf16", "fp16")}
    return next(
        (name for name, flag in flags.items() if flag is True), AUTO if AUTO in flags.values() else "fp32"
    )


def offload_device(config: ParsedConfig, what: str) -> str:
    """`what` is optimizer or param."""
    old_name = "cpu_offload" if what == "optimizer" else "cpu_offload_param"
    return "cpu" if config[ZERO + old_name] is True else config[f"{ZERO}offload_{what}.device"]


def check_precision(config: ParsedConfig) -> None:
    stage, dtype, say = stage_of(config), model_dtype(config), config.say
    if config["fp16.enabled"] is True and config["bf16.enabled"] is True:
        say(
            "error",
            "fp16.enabled",
            "fp16 and bf16 are both on",
            "Turn one off; bf16 cannot overflow as fp16 does.",
        )
    elif config["fp16.enabled"] and dtype != "bf16" and stage == 0 and config["fp16.loss_scale"] != 1:
        is_certain = dtype == "fp16" and any(key in config.given for key in _TRAINING)
        message = (
            "training in fp16 at ZeRO stage 0 is silently wrong: the gradients are divided by a loss scale"
        )
        fix = "Set zero_optimization.stage to 1, which computes the right update."
        say("error" if is_certain else "warning", "fp16.enabled", f"{message} that was never applied", fix)
    if dtype == "fp32" and stage == 0:
        message = "in fp32, stage 0 lets a non-finite gradient into the weights and reports no gradient norm"
        say("note", f"{ZERO}stage", message, "Stage 1 computes the same update without these faults.")
    autocast = config["torch_autocast.enabled"] is True and dtype_at(config, "torch_autocast.dtype")
    if autocast == "fp16" and stage in (1, 2, 3):
        message = "float16 autocast under ZeRO is silently wrong: the gradient norm stays scaled"
        say("error", "torch_autocast.dtype", message, "Use bfloat16, or fp16.enabled.")
    if config["bf16.check_grad_overflow"] is False:
        message = "one non-finite gradient will turn the weights into NaN"
        say("warning", "bf16.check_grad_overflow", message, "Set it to true.")
    for name, cause in (("param_dtype", "differs from"), ("grad_accum_dtype", "at ZeRO stage 0 must be")):
        asked = dtype_at(config, f"data_types.{name}")
        if asked and dtype not in (asked, AUTO) and (name == "param_dtype" or stage == 0):
            fix = "Remove it" + ("." if name == "param_dtype" else ", or set zero_optimization.stage to 1.")
            say("error", f"data_types.{name}", f"is {asked}, and {cause} the model's dtype, {dtype}", fix)
    if config["fp16.enabled"] and config["fp16.loss_scale"] == 0:
        for key in ("fp16.loss_scale_window", "fp16.min_loss_scale"):
            if config[key] != AUTO and config[key] <= 0:
                say("error", key, f"is {config[key]}, but a dynamic loss scale needs it above 0")
    for key in ("fp16.fp16_master_weights_and_grads", "bf16.bf16_master_weights_and_grads"):
        if config[key] is True and stage == 0:
            say("error", key, "needs ZeRO stage 1, 2 or 3", "Set zero_optimization.stage.")
    if (
        config["bf16.bf16_optimizer_states"] is True
        and config["bf16.bf16_master_weights_and_grads"] is not True
    ):
        say("error", "bf16.bf16_optimizer_states", "needs bf16_master_weights_and_grads", "Turn that on too.")


def check_stage(config: ParsedConfig) -> None:
    stage = stage_of(config)
    if not isinstance(stage, int):
        return
    for stages, names in _ONLY_AT.items():
        for name in names:
            device = offload_device(config, "param" if "param" in name else "optimizer")
            is_off = "offload" in name and device == "none"
            if ZERO + name in config.given and stage not in stages and not is_off:
                needed = " or ".join(map(str, stages))
                level: Level = "warning" if stage < min(stages) else "note"
                fix = f"Remove it, or use stage {needed}."
                config.say(level, ZERO + name, f"{NO_EFFECT} {stage}", fix)
    gathers = ("gather_16bit_weights_on_model_save", "stage3_gather_fp16_weights_on_model_save")
    if stage == 3 and not any(config[ZERO + name] for name in gathers):
        config.spelling.setdefault(ZERO + gathers[0], f"{ZERO}stage3_{gathers[0]}")
        message = f"{SAVES_NOTHING}: save_16bit_model writes nothing, and"
        fix = "Set it to true, or run zero_to_fp32.py on a checkpoint afterwards."
        config.say("warning", ZERO + gathers[0], f"{message} save_pretrained writes empty tensors", fix)


def check_deprecated(config: ParsedConfig) -> None:
    for key, value in config.given.items():
        new = keys.table("keys").get(key, {}).get("replaced_by")
        if new is None or value == AUTO:
            continue
        sibling = f"{key.rpartition('.')[0]}.{new}"
        if sibling in config.given and sibling not in config.automatic:
            config.say(
                "error", key, f"is the old name of {config.spelling[sibling]}, which is set too", "Keep one."
            )
        else:
            config.say("note", key, "deprecated", f"Use {new}." if new else "Remove it.")
