"""What happens at which step. DeepSpeed's own schedulers spend steps at a learning rate of zero."""

import math

from workbench.config.schema import Train

WSD_DECAY_SHARE = 0.2
AUTO_EVALUATIONS = 5


def is_evaluated(train: Train, step: int, steps: int) -> bool:
    intervals = [train.eval_every] if isinstance(train.eval_every, int) else []
    if train.eval_every == "auto":
        # On steps that are saved, so that there is a best checkpoint to keep.
        fifth, saves = math.ceil(steps / AUTO_EVALUATIONS), train.save_every
        intervals = [fifth - fifth % saves] if 0 < saves < fifth else [fifth, saves]
    return step == steps or any(every and step % every == 0 for every in intervals)


def warmup_steps(train: Train, steps: int) -> int:
    # Rounded first, since 0.07 * 100 is a little over 7.
    return int(train.warmup) if train.warmup >= 1 else math.ceil(round(train.warmup * steps, 9))


def _decay(train: Train, step: int, steps: int) -> float:
    """It would reach zero one step after the last."""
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
    """For `step` in 1..`steps`."""
    warmup = warmup_steps(train, steps)
    return train.lr * step / warmup if step <= warmup else train.lr * _decay(train, step, steps)


def rate_after_change(train: Train, step: int, steps: int, changed_after: int, value: float) -> float:
    """`value` at the next step, and the rest of the decay from there. A warm-up would climb past it."""
    return value * (_decay(train, step, steps) / _decay(train, changed_after + 1, steps))
