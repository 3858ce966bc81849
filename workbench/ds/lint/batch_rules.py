"""train_batch_size = train_micro_batch_size_per_gpu x gradient_accumulation_steps x ranks."""

import math

from workbench.ds.lint.reading import AUTO, ParsedConfig

TOTAL, MICRO, STEPS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


def check_batch(config: ParsedConfig, world_size: int | None) -> None:
    if config[TOTAL] is None and config[MICRO] is None:
        fix = f'Add {MICRO}; under Hugging Face it can be "auto".'
        config.say("error", TOTAL, f"DeepSpeed needs this or {MICRO}", fix)
    if config[TOTAL] in (None, AUTO):
        return
    total = config[TOTAL]
    factors = {key: config[key] for key in (MICRO, STEPS) if config[key] not in (None, AUTO)}
    is_complete = len(factors) == 2
    if world_size:  # the ranks of a sequence-parallel or tensor-parallel group take the same examples
        for size in (config["sequence_parallel_size"], config["tensor_parallel.autotp_size"]):
            if isinstance(size, int) and size > 1 and world_size % size == 0:
                world_size //= size
        factors["ranks"] = world_size
    unit = math.prod(factors.values())
    product = " x ".join(f"{factor} ({name})" for name, factor in factors.items())
    if is_complete and world_size and total != unit:
        fix = f"Set it to {unit}, or leave out one of the three, and DeepSpeed works it out."
        config.say("error", TOTAL, f"is {total}, but {product} is {unit}", fix)
    elif total % unit:
        below = total - total % unit
        offers = " or ".join(str(size) for size in (below, below + unit) if size)
        config.say("error", TOTAL, f"is {total}, which is no multiple of {product}. Use {offers}")
    elif is_complete and not world_size and total != unit:
        message = (
            f"multiplies out on {total // unit} data-parallel ranks only: on any other number it is refused"
        )
        config.say("warning", TOTAL, message, "Say how many there are with --world-size.")
