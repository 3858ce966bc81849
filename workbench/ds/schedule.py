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


def learning_rate(train: Train, step: int, steps: int) -> float:
    """For `step` in 1..`steps`. The decay would reach zero one step after the last."""
    warmup = warmup_steps(train, steps)
    if step <= warmup:
        return train.lr * step / warmup
    progress = (step - warmup - 1) / (steps - warmup)
    factors = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "wsd": min(1.0, (1 - progress) / WSD_DECAY_SHARE),
    }
    return train.lr * factors[train.schedule]
