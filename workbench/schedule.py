"""The learning rate at each step, and which steps are evaluated and saved.

wb sets the learning rate itself, because DeepSpeed's schedulers waste steps at a learning rate of zero.
Throughout, `step` counts from 1, and `steps` is the length of the run.
"""

import math

from workbench.config.schema import Train

WSD_DECAY_SHARE = 0.2
"""The fraction of the steps after the warm-up over which the warmup-stable-decay schedule decays."""
AUTO_EVALUATIONS = 5
"""The number of evaluations that `eval_every: auto` aims for."""


def _evaluation_intervals(train: Train, steps: int) -> list[int]:
    """List the intervals, in steps, at whose multiples the run is evaluated. An interval of 0 is unused."""
    if train.eval_every != "auto":
        return [train.eval_every]
    # A best step that has a checkpoint needs no other copy, and can be trained on from. So if saves are the
    # more frequent, the interval is rounded down to a multiple of theirs. Otherwise each saved step is
    # evaluated as well as each multiple of the interval.
    interval = math.ceil(steps / AUTO_EVALUATIONS)
    if 0 < train.save_every < interval:
        return [interval - interval % train.save_every]
    return [interval, train.save_every]


def is_evaluated(train: Train, step: int, steps: int) -> bool:
    """Return whether an evaluation is due after this step. The run's last step is always evaluated."""
    intervals = _evaluation_intervals(train, steps)
    return step == steps or any(interval > 0 and step % interval == 0 for interval in intervals)


def is_saved(train: Train, step: int, steps: int) -> bool:
    """Return whether a checkpoint is due after this step. The run's last step is always saved."""
    return step == steps or (train.save_every > 0 and step % train.save_every == 0)


def warmup_steps(train: Train, steps: int) -> int:
    """Return the length of the warm-up in steps, whether `train.warmup` gives steps or a fraction."""
    if train.warmup >= 1:
        return int(train.warmup)
    # Rounded first, since 0.07 * 100 is a little over 7 in floating point.
    return math.ceil(round(train.warmup * steps, 9))


def _decay_factor(train: Train, step: int, steps: int) -> float:
    """Return the fraction of the peak learning rate that the decay leaves at this step.

    It is 1 up to the first step after the warm-up. Unless the schedule is `constant`, it would reach 0 one
    step after the run's last.
    """
    warmup = warmup_steps(train, steps)
    if step <= warmup:
        return 1.0
    progress = (step - warmup - 1) / (steps - warmup)
    factors = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "wsd": min(1.0, (1 - progress) / WSD_DECAY_SHARE),
    }
    return factors[train.schedule]


def learning_rate(train: Train, step: int, steps: int) -> float:
    """Return the learning rate of a step: a linear warm-up to `train.lr`, and then the decay."""
    warmup = warmup_steps(train, steps)
    if step <= warmup:
        return train.lr * step / warmup
    return train.lr * _decay_factor(train, step, steps)


def learning_rate_after_change(
    train: Train, step: int, steps: int, changed_after: int, value: float
) -> float:
    """Return the learning rate of a step, given that a user set it to `value` after step `changed_after`.

    The next step uses `value`, and the decay goes on in proportion from there. Any warm-up that is left is
    dropped, since it would climb past `value`.
    """
    return value * (_decay_factor(train, step, steps) / _decay_factor(train, changed_after + 1, steps))
