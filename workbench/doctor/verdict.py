"""Whether a dtype is safe, and if not, where and why."""

import math
from dataclasses import dataclass

from workbench.doctor.comparison import DtypeComparison
from workbench.doctor.report import Verdict, power
from workbench.doctor.trial import Fault, Scaling, Trial
from workbench.dtypes import DTYPES
from workbench.findings import Finding, Level

# Healthy models reach 0.15 in bf16. A gradient of zeros is off by 1.
NOISY_GRADIENT, WRONG_GRADIENT = 0.5, 0.9
# Activations move with the data and the weights, and no loss scale helps them.
THIN_HEADROOM, NOTABLE_HEADROOM = 1.5, 4


@dataclass(frozen=True)
class Problem:
    """A finding about one dtype. `error` means that the dtype is unsafe."""

    level: Level
    module: str
    summary: str
    message: str
    fix: str = ""
    """Beside choosing another dtype."""

    def finding(self, is_used: bool, other_dtype: str | None) -> Finding:
        level = "warning" if self.level == "error" and not is_used else self.level
        switch = f"wb config set dtype {other_dtype}" if other_dtype and is_used and level != "note" else ""
        return Finding(level, self.module, self.message, self.fix or switch)


def _fault(fault: Fault, dtype: str, comparison: DtypeComparison, trial: Trial, scaling: Scaling) -> Problem:
    module, skipped = fault.module, "Training would skip every such step."
    if fault.stage == "raised":
        is_fill = "without overflow" in fault.detail
        what = "uses a constant, such as a mask's fill, that overflows" if is_fill else "fails in"
        message = f"{what} {dtype}, so training would stop at once ({fault.detail})"
        return Problem("error", module, "a fill overflows" if is_fill else "fails", message)
    if fault.stage == "backward":
        message, fix = f"is the first whose gradient is not finite in {dtype}", ""
        if DTYPES[dtype].loss_scaling:
            message += f", at the lowest loss scale allowed, {power(trial.scale)}"
        if DTYPES[dtype].loss_scaling and scaling.lowest > 1:
            fix = "In deepspeed.overrides, set fp16.loss_scale to 0 and fp16.min_loss_scale to 1."
        return Problem("error", module, "gradients overflow", f"{message}. {skipped}", fix)
    peak, largest = comparison.peaks.get(module, 0), DTYPES[dtype].largest
    if largest < peak < math.inf:
        message = f"overflows {dtype}: it reaches {peak:.3g} in fp32, and {dtype} ends at {largest:.5g}"
        return Problem("error", module, "activations overflow", f"{message}. {skipped}")
    return Problem("error", module, "not finite", f"is the first that is not finite in {dtype}. {skipped}")


def _underflow(comparison: DtypeComparison) -> tuple[str, str] | None:
    """The module in which gradients vanish, and the harm."""
    if not (starved := comparison.starved):
        return None
    origin = comparison.vanishing_point or starved[0]
    others = f" and {len(starved) - 1} more" if starved[1:] else ""
    return origin, f"{starved[0]}{others} would hardly learn, and no step would be skipped to show it"


def _inaccuracy(dtype: str, comparison: DtypeComparison, trial: Trial, scaling: Scaling) -> Problem | None:
    if DTYPES[dtype].loss_scaling and (underflow := _underflow(comparison)):
        message = (
            f"gradients underflow {dtype} here at {power(trial.scale)}, the highest loss scale that the run "
            f"would reach: {underflow[1]}"
        )
        fix = "In deepspeed.overrides, set fp16.loss_scale to 0." if scaling.lowest == scaling.highest else ""
        return Problem("error", underflow[0], "gradients underflow", message, fix)
    if (error := comparison.gradient.error or 0) < NOISY_GRADIENT:
        return None
    outputs, weights = comparison.tallies["output"], comparison.tallies["weight_gradient"]
    drifted = (module for module, tally in outputs.items() if (tally.error or 0) > NOISY_GRADIENT / 2)
    module = next(drifted, None) or max(weights, key=lambda name: weights[name].wrong)
    message = f"loses precision in {dtype}: the whole gradient is {error:.0%} away from fp32's"
    return Problem("warning" if error < WRONG_GRADIENT else "error", module, "gradients are wrong", message)


def _tightness(dtype: str, comparison: DtypeComparison) -> Problem | None:
    peak, module = comparison.tightest
    if module is None or not 1 <= (room := comparison.least_headroom) < NOTABLE_HEADROOM:
        return None
    message = f"reaches {peak:,.0f}, and overflows {dtype} if training makes it {room:.1f} times as large"
    return Problem("warning" if room < THIN_HEADROOM else "note", module, "little headroom", message)


def slow_start(dtype: str, at_start: DtypeComparison, scaling: Scaling, settled: float) -> Problem | None:
    if not (underflow := _underflow(at_start)):
        return None
    message = (
        f"gradients underflow {dtype} here while the loss scale climbs from {power(scaling.start)} to "
        f"{power(settled)}: until then {underflow[1]}"
    )
    fix = f"wb config set deepspeed.overrides.fp16.initial_scale_power {math.log2(settled):.0f}"
    return Problem("warning", underflow[0], "starts by underflowing", message, fix)


def problems(dtype: str, comparison: DtypeComparison, trial: Trial, scaling: Scaling) -> list[Problem]:
    if trial.fault:
        return [_fault(trial.fault, dtype, comparison, trial, scaling)]
    return list(filter(None, [_inaccuracy(dtype, comparison, trial, scaling), _tightness(dtype, comparison)]))


def verdict(dtype: str, comparison: DtypeComparison, trial: Trial, found: list[Problem]) -> Verdict:
    errors = [problem for problem in found if problem.level == "error"]
    worst = [*errors, *(problem for problem in found if problem.level == "warning")]
    return Verdict(
        safe=not errors,
        first_bad_module=errors[0].module if errors else None,
        problem=worst[0].summary if worst else None,
        loss=None if trial.fault else trial.loss,
        loss_scale=trial.scale if DTYPES[dtype].loss_scaling else None,
        gradient_error=None if trial.fault else comparison.gradient.error,
        underflow=None if trial.fault else comparison.gradient.underflow,
        headroom=comparison.least_headroom,
        modules=comparison.figures(),
    )


def recommend(verdicts: dict[str, Verdict], native: frozenset[str], device: str) -> tuple[str | None, str]:
    """Speed decides among the dtypes with no problem, and range between the two that are as fast."""
    clean = [name for name in ("bf16", "fp16") if verdicts[name].problem is None]
    if not verdicts["fp32"].safe:
        return None, "No dtype is safe: the fault shows in fp32 too."
    if fast := [name for name in clean if name in native and (device == "GPU" or name == "bf16")]:
        return fast[0], f"Use {fast[0]}: it is safe, and this {device} computes it natively."
    if not clean:
        return "fp32", "Use fp32: both 16-bit dtypes have a problem."
    slow = f"Use fp32 on this {device}, where {clean[0]} is no faster."
    return "fp32", f"{slow} On a GPU that has {clean[0]}, use that."
