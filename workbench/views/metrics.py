"""What each metric is called, how it is written, and which ones lead."""

import math

from workbench.runs.curves import Curves
from workbench.views.text import compact, number

LABELS = {
    "loss": "loss",
    "reward": "reward",
    "accuracy": "accuracy",
    "kl": "KL",
    "margin": "margin",
    "grad_norm": "grad norm",
    "lr": "learning rate",
    "speed": "tokens/s",
    "loss_scale": "loss scale",
    "entropy": "entropy",
    "length": "answer length",
    "finished": "answers that stop",
    "no_signal": "groups with no signal",
    "value_loss": "value loss",
    "pretrain_loss": "pretrain loss",
    "clipped": "tokens clipped",
    "ratio": "probability ratio",
}
EXACT = ("lr", "loss_scale")
"""Set and not measured, so never smoothed."""
_SHARES = ("accuracy", "finished", "no_signal", "clipped")
_NOT_CURVES = {
    "step", "time", "tokens", "seconds", "skipped",
    # Other trainers' counters, and their own names for metrics that are recorded under wb's too.
    "epoch", "runtime", "samples_per_second", "steps_per_second", "num_tokens", "num_input_tokens_seen",
    "learning_rate", "rewards/accuracies", "rewards/margins", "completions/mean_length",
    "frac_reward_zero_std",
}  # fmt: skip


def learns_from_rewards(curves: Curves) -> bool:
    return curves.reader.job.settings["objective"] in ("ppo", "grpo") or "reward" in curves.names


def label(name: str) -> str:
    if name.startswith("eval_"):
        return "eval " + label(name.removeprefix("eval_"))
    return LABELS.get(name, name.replace("_", " "))


def written(name: str, value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return number(value)
    if name == "speed":
        return compact(value)
    if name == "loss_scale":
        return f"{value:.0f}" if value >= 1 else number(value)
    if name.removeprefix("eval_") in _SHARES and 0 <= value <= 1:
        return f"{value:.1%}"
    return number(value, 4 if name.endswith(("loss", "reward")) else 3)


def charted(*runs: Curves) -> list[str]:
    """The metrics of these runs, the most telling first. An evaluation shares its metric's chart."""
    names = {name.removeprefix("eval_") for curves in runs for name in curves.names} - _NOT_CURVES
    order = list(LABELS)
    if learns_from_rewards(runs[0]):
        order = ["reward", "kl", "length", "entropy", *order]
    known = [name for name in dict.fromkeys(order) if name in names or name == order[0]]
    return known + sorted(names - set(known))
