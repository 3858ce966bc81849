"""What is going wrong with a run, in plain words."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from rich.text import Text

from workbench.runs.curves import Curves
from workbench.runs.reader import RunReader
from workbench.runs.spikes import spikes
from workbench.views.metrics import learns_from_rewards
from workbench.views.palette import Palette
from workbench.views.text import counted, literal, number

SPIKE_DEVIATIONS = 6
LASTING = 10
"""Steps that something must go on for, before it is more than noise."""


@dataclass(frozen=True)
class Alert:
    headline: str
    advice: str = ""
    is_error: bool = False
    has_rows: bool = False
    """Whether a step's data may be the cause."""

    @property
    def glyph(self) -> str:
        return "✗" if self.is_error else "!"


def _skips(curves: Curves) -> Iterator[Alert]:
    steps, losses = curves.steps_of("loss"), curves.values("loss")
    if len(bad := steps[~np.isfinite(losses)]):
        headline = f"The loss was not finite in {counted(len(bad), 'step')}, first at step {bad[0]:,.0f}"
        yield Alert(headline, is_error=True, has_rows=True)
    skipped = curves.values("skipped")[-LASTING:]
    if skipped.sum() == LASTING and np.isfinite(losses[-1:]).all() and (curves.last("loss_scale") or 1) <= 1:
        headline = f"The last {LASTING} steps were all skipped: their gradients are not finite"
        yield Alert(headline, "Nothing is being learnt.", True)


def _spikes(curves: Curves) -> Iterator[Alert]:
    losses = curves.values("loss")
    # A loss near zero jumps to many times itself all the time, so the first loss sets a floor.
    floor = 0.04 * abs(next((loss for loss in losses[:LASTING] if np.isfinite(loss)), 0))
    found = [
        spike
        for spike in spikes(losses)
        if spike.deviations > SPIKE_DEVIATIONS and spike.value - spike.usual > max(0.15 * spike.usual, floor)
    ]
    if found:
        worst, step = found[0], int(curves.steps_of("loss")[found[0].index])
        headline = (
            f"The loss spiked at step {step:,}, from {number(worst.usual, 3)} to {number(worst.value, 3)}"
        )
        others = f" (and {len(found) - 1:,} more)" if len(found) > 1 else ""
        yield Alert(headline + others, has_rows=True)


def _divergence(curves: Curves) -> Iterator[Alert]:
    finite = np.isfinite(curves.values("loss"))
    steps, losses = curves.steps_of("loss")[finite], curves.values("loss")[finite]
    size = max(LASTING, len(losses) // 200)
    if len(losses) < 2 * size:
        return
    levels = np.median(losses[len(losses) % size :].reshape(-1, size), axis=1)
    best, now = int(levels.argmin()), levels[-1]
    if now - levels[best] > max(0.5 * abs(levels[best]), 0.2 * abs(levels[0])):
        step = int(steps[len(losses) % size + best * size + size - 1])
        change = f"from {number(levels[best], 3)} to {number(now, 3)}"
        advice = "Lower the learning rate, or start anew from an earlier step: `wb export RUN OUT --step N`."
        yield Alert(f"The loss has climbed since step {step:,}, {change}", advice)


def _evaluation(curves: Curves) -> Iterator[Alert]:
    losses = curves.values("eval_loss")
    if len(losses) < 3 or not np.isfinite(losses[-2:]).all():
        return
    best = int(np.where(np.isfinite(losses), losses, np.inf).argmin())
    from_rewards = learns_from_rewards(curves)
    tolerance = max(0.01 * abs(losses[best]), 0.25 * np.ptp(losses[np.isfinite(losses)]) * from_rewards)
    if losses[-2:].min() - losses[best] > tolerance and losses[-1] >= losses[-3:].mean():
        step = int(curves.steps_of("eval_loss")[best])
        change = f"{number(losses[best], 3)} at step {step:,}, {number(losses[-1], 3)} now"
        cause = "is losing reward or straying from its start" if from_rewards else "may be overfitting"
        yield Alert(f"Evaluation loss is rising: {change}", f"The model {cause}.")


def _loss_scale(curves: Curves) -> Iterator[Alert]:
    indices, scales = curves.column("loss_scale")
    # The search for a first scale that works is no collapse, unless it gets to the bottom.
    worked = scales[~np.isin(indices, curves.column("skipped")[0][curves.values("skipped") > 0])]
    if len(scales) and (scales[-1] <= worked.max(initial=0) / 64 or scales[-1] <= min(2, scales[0] / 16)):
        headline = f"The loss scale is collapsing: it has fallen to {scales[-1]:,g}"
        yield Alert(headline, "Gradients keep overflowing fp16: use bf16 or fp32.")


def _rewards(curves: Curves) -> Iterator[Alert]:
    kl, idle = (curves.values(name)[-LASTING:] for name in ("kl", "no_signal"))
    if len(kl) == LASTING and (kl < 0).sum() >= LASTING - 1 and np.median(kl) < -1e-3:
        headline = f"The KL has stayed negative, at about {number(float(np.median(kl)), 2)}"
        advice = "The penalty now pays the model: its answers are not true samples of it."
        yield Alert(headline, advice)
    if len(idle) >= min(LASTING, curves.reader.job.steps or LASTING) and idle.mean() >= 0.9:
        headline = f"No learning signal: in {idle.mean():.0%} of recent groups all answers got one reward"
        advice = "Read the samples; try partial rewards, easier prompts or a larger grpo.group_size."
        yield Alert(headline, advice)


def of_curves(curves: Curves) -> list[Alert]:
    """The gravest first."""
    # A policy's loss is around zero whether it learns or not.
    of_loss = [] if learns_from_rewards(curves) else [_divergence, _spikes]
    checks = [_skips, _loss_scale, _rewards, *of_loss, _evaluation]
    with np.errstate(over="ignore", invalid="ignore"):
        return curves.derived("alerts", lambda: [alert for check in checks for alert in check(curves)])


def doctor_advice(reader: RunReader) -> str:
    if reader.status != "failed" or reader.is_external or "wb doctor" in (reader.outcome.explanation or ""):
        return ""
    if not (reader.run.replay.is_dir() or "not finite" in (reader.outcome.error or "")):
        return ""
    return f"`wb doctor {shlex.quote(f'run:{reader.run.name}')}` finds where the numbers break."


def alerts(curves: Curves) -> list[Alert]:
    reader = curves.reader
    if not reader.outcome.error:
        return of_curves(curves)
    opening = {"stalled": "has stalled", "lost": "is lost"}.get(reader.status, reader.status)
    advice = " ".join(filter(None, [doctor_advice(reader), reader.outcome.fix]))
    return [Alert(f"The run {opening}: {reader.outcome.error}", advice, True), *of_curves(curves)]


def as_text(alert: Alert, palette: Palette) -> Text:
    headline = literal(f"{alert.glyph} {alert.headline}.", palette.bad if alert.is_error else palette.orange)
    return Text.assemble(headline, literal(alert.advice and f" {alert.advice}", palette.muted))
