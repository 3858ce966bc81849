"""Label the metrics that a run records, format their values, and put them in order."""

import math

from workbench.runs.curves import Curves
from workbench.views.text import compact, number

LABELS = {
    "loss": "loss",
    "reward": "reward",
    "accuracy": "accuracy",
    "good_reward": "reward of the good",
    "bad_reward": "reward of the bad",
    "kl": "KL",
    "margin": "margin",
    "grad_norm": "grad norm",
    "lr": "learning rate",
    "speed": "tokens/s",
    "loss_scale": "loss scale",
    "entropy": "entropy",
    "length": "completion length",
    "finished": "completions that stop",
    "cut": "completions cut short",
    "no_signal": "groups with no signal",
    "tool_calls": "tool calls",
    "tool_errors": "tool calls that fail",
    "value_loss": "value loss",
    "pretrain_loss": "pretraining loss",
    "clipped": "tokens clipped",
    "ratio": "probability ratio",
}
"""The label of each stored metric, in the order in which their charts are shown."""
NEVER_SMOOTHED = ("lr", "loss_scale")
"""These are set and not measured, so they have no noise."""
_FIRST_WITH_REWARDS = ("reward", "kl", "length", "entropy")
_PERCENTAGES = ("accuracy", "finished", "cut", "no_signal", "clipped", "tool_errors")
_NOT_CHARTED = {
    "step", "time", "tokens", "seconds", "skipped",
    # Other trainers' counters, and their own names for metrics that are recorded under wb's too.
    "epoch", "runtime", "samples_per_second", "steps_per_second", "num_tokens", "num_input_tokens_seen",
    "learning_rate", "rewards/accuracies", "rewards/margins", "completions/mean_length",
    "frac_reward_zero_std",
}  # fmt: skip


def leads_with_reward(curves: Curves) -> bool:
    """Return whether the run's progress shows in its reward. Its loss then says little."""
    return curves.reader.lead_metric == "reward"


def label(name: str) -> str:
    """Return the words for a stored metric, such as `eval completion length` for `eval_length`."""
    if name.startswith("eval_"):
        return "eval " + label(name.removeprefix("eval_"))
    if name.startswith("rewards/"):  # the user's own name
        return name
    return LABELS.get(name, name.replace("_", " "))


def formatted(name: str, value: float | None) -> str:
    """Write a value of a metric, with the unit and the digits that suit it."""
    if value is None or not math.isfinite(value):
        return number(value)
    if name == "speed":
        return compact(value)
    if name == "loss_scale":
        return f"{value:.0f}" if value >= 1 else number(value)
    if name.removeprefix("eval_") in _PERCENTAGES and 0 <= value <= 1:
        return f"{value:.1%}"
    return number(value, 4 if name.endswith(("loss", "reward")) else 3)


def charted(*runs: Curves) -> list[str]:
    """List the metrics of these runs that get a chart. An evaluation shares the chart of its metric.

    The first run's lead metric comes first, even before it has a value. Unknown metrics come last.
    """
    recorded = {name.removeprefix("eval_") for curves in runs for name in curves.names} - _NOT_CHARTED
    preferred = list(LABELS)
    if leads_with_reward(runs[0]):
        parts = sorted(name for name in recorded if name.startswith("rewards/") and name.count("/") == 1)
        preferred = [*_FIRST_WITH_REWARDS, *parts, *preferred]
    known = [name for name in preferred if name in recorded]
    return list(dict.fromkeys([runs[0].reader.lead_metric, *known, *sorted(recorded)]))
