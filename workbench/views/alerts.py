"""Look for signs of trouble in a run's curves and outcome, and put them into plain words.

docs/dashboard.md lists each alert with its thresholds.
"""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from rich.text import Text

from workbench.runs.curves import Curves
from workbench.runs.reader import RunReader
from workbench.runs.spikes import spikes
from workbench.views.metrics import label, leads_with_reward
from workbench.views.palette import Palette
from workbench.views.text import counted, literal, number

SPIKE_DEVIATIONS = 6
"""How many times its usual change the loss must jump, to raise an alert."""
RECENT_STEPS = 10
"""How many steps something must go on for, to be more than noise."""


@dataclass(frozen=True)
class Alert:
    """One sign of trouble. It is a warning unless `is_error` is set."""

    headline: str
    advice: str = ""
    is_error: bool = False
    may_be_data: bool = False
    """Whether a step's data may be the cause, so that its rows are worth a look."""


def _non_finite_loss(curves: Curves) -> Iterator[Alert]:
    steps = curves.steps_of("loss")[~np.isfinite(curves.values("loss"))]
    if len(steps):
        headline = f"The loss was not finite in {counted(len(steps), 'step')}, first at step {steps[0]:,.0f}"
        yield Alert(headline, is_error=True, may_be_data=True)


def _all_steps_skipped(curves: Curves) -> Iterator[Alert]:
    all_skipped = curves.values("skipped")[-RECENT_STEPS:].sum() == RECENT_STEPS
    loss_is_finite = np.isfinite(curves.values("loss")[-1:]).all()  # or else the alert above covers it
    scale_can_fall = (curves.last("loss_scale") or 1) > 1  # then fp16 may still find a scale that works
    if all_skipped and loss_is_finite and not scale_can_fall:
        headline = f"The last {RECENT_STEPS} steps were all skipped: their gradients are not finite"
        yield Alert(headline, "Nothing is being learnt.", is_error=True)


def _loss_spikes(curves: Curves) -> Iterator[Alert]:
    losses = curves.values("loss")
    # A loss near zero jumps to many times itself all the time, so the first loss sets a floor.
    first_loss = next((loss for loss in losses[:RECENT_STEPS] if np.isfinite(loss)), 0)
    floor = 0.04 * abs(first_loss)
    found = [
        spike
        for spike in spikes(losses)
        if spike.deviations > SPIKE_DEVIATIONS and spike.value - spike.usual > max(0.15 * spike.usual, floor)
    ]
    if not found:
        return
    worst = found[0]
    step = int(curves.steps_of("loss")[worst.index])
    headline = f"The loss spiked at step {step:,}, from {number(worst.usual, 3)} to {number(worst.value, 3)}"
    if len(found) > 1:
        headline += f" (and {len(found) - 1:,} more)"
    yield Alert(headline, may_be_data=True)


def _climbing_loss(curves: Curves) -> Iterator[Alert]:
    finite = np.isfinite(curves.values("loss"))
    steps = curves.steps_of("loss")[finite]
    losses = curves.values("loss")[finite]
    # The curve is cut into about 200 blocks that end at the newest step. Their medians ignore spikes.
    block_size = max(RECENT_STEPS, len(losses) // 200)
    if len(losses) < 2 * block_size:
        return
    left_over = len(losses) % block_size
    medians = np.median(losses[left_over:].reshape(-1, block_size), axis=1)
    best = int(medians.argmin())
    if medians[-1] - medians[best] > max(0.5 * abs(medians[best]), 0.2 * abs(medians[0])):
        end_of_best = int(steps[left_over + (best + 1) * block_size - 1])
        change = f"from {number(medians[best], 3)} to {number(medians[-1], 3)}"
        advice = "Lower the learning rate, or start anew from an earlier step: `wb export RUN OUT --step N`."
        yield Alert(f"The loss has climbed since step {end_of_best:,}, {change}", advice)


def _score_at_its_best(curves: Curves) -> str:
    """Say so if the score that picks the best step is at its best now. A rising loss then matters less."""
    reader = curves.reader
    best, key = reader.best, reader.best_key
    if key == "eval_loss" or not best or reader.baseline_is_best or reader.last(key) != best[key]:
        return ""
    return f"But {label(key)} is at its best, {number(best[key], 3)}."


def _rising_eval_loss(curves: Curves) -> Iterator[Alert]:
    losses = curves.values("eval_loss")
    if len(losses) < 3 or not np.isfinite(losses[-2:]).all():
        return
    finite = np.isfinite(losses)
    best = int(np.where(finite, losses, np.inf).argmin())
    tolerance = 0.01 * abs(losses[best])
    cause = "may be overfitting"
    if leads_with_reward(curves):
        # Here the evaluation loss is the KL penalty minus the reward of sampled completions, which is noisy.
        tolerance = max(tolerance, 0.25 * np.ptp(losses[finite]))
        cause = "is losing reward or straying from its start"
    last_two_are_worse = losses[-2:].min() - losses[best] > tolerance
    is_falling_again = not losses[-1] >= losses[-3:].mean()
    if last_two_are_worse and not is_falling_again:
        step = int(curves.steps_of("eval_loss")[best])
        change = f"{number(losses[best], 3)} at step {step:,}, {number(losses[-1], 3)} now"
        yield Alert(
            f"Evaluation loss is rising: {change}", _score_at_its_best(curves) or f"The model {cause}."
        )


def _collapsing_loss_scale(curves: Curves) -> Iterator[Alert]:
    indices, scales = curves.column("loss_scale")
    if not len(scales):
        return
    skip_indices, skipped = curves.column("skipped")
    scales_that_worked = scales[~np.isin(indices, skip_indices[skipped > 0])]
    # fp16 starts with a high scale and halves it until one works. That is no collapse, unless none does.
    fell_after_working = scales[-1] <= scales_that_worked.max(initial=0) / 64
    reached_the_bottom = scales[-1] <= min(2, scales[0] / 16)
    if fell_after_working or reached_the_bottom:
        headline = f"The loss scale is collapsing: it has fallen to {scales[-1]:,g}"
        yield Alert(headline, "Gradients keep overflowing fp16: use bf16 or fp32.")


def _negative_kl(curves: Curves) -> Iterator[Alert]:
    # The KL is estimated from samples, so one step's can be negative. Only bias keeps it negative.
    kl = curves.values("kl")[-RECENT_STEPS:]
    if len(kl) == RECENT_STEPS and (kl < 0).sum() >= RECENT_STEPS - 1 and np.median(kl) < -1e-3:
        headline = f"The KL has stayed negative, at about {number(float(np.median(kl)), 2)}"
        yield Alert(headline, "The penalty now pays the model: its completions are not true samples of it.")


def _no_learning_signal(curves: Curves) -> Iterator[Alert]:
    # Where a prompt's completions are compared with each other, equal rewards make every advantage zero.
    shares = curves.values("no_signal")[-RECENT_STEPS:]
    enough_steps = min(RECENT_STEPS, curves.reader.job.steps or RECENT_STEPS)
    if len(shares) >= enough_steps and shares.mean() >= 0.9:
        spec = curves.reader.spec
        group_size = spec.key("group_size") if spec and spec.section else "group size"
        yield Alert(
            f"No learning signal: in {shares.mean():.0%} of recent groups all completions got one reward",
            f"Read the samples; try partial rewards, easier prompts or a larger {group_size}.",
        )


def curve_alerts(curves: Curves) -> list[Alert]:
    """Return the alerts that the run's metrics raise, the gravest first."""
    checks = [_non_finite_loss, _all_steps_skipped, _collapsing_loss_scale, _negative_kl, _no_learning_signal]
    if not leads_with_reward(curves):  # a policy-gradient loss is around zero whether it learns or not
        checks += [_climbing_loss, _loss_spikes]
    checks.append(_rising_eval_loss)
    with np.errstate(over="ignore", invalid="ignore"):
        return curves.cached("alerts", lambda: [alert for check in checks for alert in check(curves)])


def self_check_alerts(reader: RunReader) -> list[Alert]:
    """Return an alert for each shortcut that the self-check gave up."""
    warnings = reader.self_check.warnings if reader.self_check else []
    return [Alert(warning) for warning in warnings]


def _ended_non_finite(curves: Curves) -> bool:
    """Return whether a recent loss, or a weight when it was last measured, was not finite."""
    if not np.isfinite(curves.values("loss")[-RECENT_STEPS:]).all():
        return True
    _, tensors = curves.reader.parameters()
    return any(tensor.get("nonfinite") for tensor in tensors)


def doctor_advice(curves: Curves) -> str:
    """Point to `wb doctor` if the run failed with values that are not finite. Otherwise return ""."""
    reader = curves.reader
    if reader.status != "failed" or reader.is_external:
        return ""
    # A worker that keeps a step for the doctor to replay says so itself, in the outcome's fix.
    if reader.run.replay.is_dir() or not _ended_non_finite(curves):
        return ""
    return f"`wb doctor {shlex.quote(f'run:{reader.run.name}')}` finds where the numbers break."


def alerts(curves: Curves) -> list[Alert]:
    """Return all of a run's alerts: first why it failed, is lost or has stalled, then the others."""
    outcome = curves.reader.outcome
    others = [*curve_alerts(curves), *self_check_alerts(curves.reader)]
    if not outcome.error:
        return others
    verb = {"stalled": "has stalled", "lost": "is lost"}.get(outcome.status, outcome.status)
    advice = " ".join(part for part in (doctor_advice(curves), outcome.fix) if part)
    return [Alert(f"The run {verb}: {outcome.error}", advice, is_error=True), *others]


def as_text(alert: Alert, palette: Palette) -> Text:
    """Write an alert as its headline in colour, followed by its advice."""
    glyph, colour = ("✗", palette.bad) if alert.is_error else ("!", palette.orange)
    parts = [literal(f"{glyph} {alert.headline}.", colour)]
    if alert.advice:
        parts.append(literal(f" {alert.advice}", palette.muted))
    return Text.assemble(*parts)
