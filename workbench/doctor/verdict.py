"""Decides whether a dtype is safe, says where and why if it is not, and recommends one."""

import math
from dataclasses import dataclass

from workbench.doctor.comparison import DtypeComparison
from workbench.doctor.report import Verdict, scale_text
from workbench.doctor.trial import LossScaleRange, Trial, TrialFailure
from workbench.dtypes import DTYPES
from workbench.findings import Finding, Level

# Limits on the whole gradient's relative error. Healthy models reach 0.15 in bf16, and all zeros give 1.
GRADIENT_ERROR_WARNING = 0.5
GRADIENT_ERROR_UNSAFE = 0.9
# Limits on the least headroom. Activations move with the data and the weights, and no loss scale helps them.
HEADROOM_WARNING = 1.5
HEADROOM_NOTE = 4

_STEP_IS_SKIPPED = "Training would skip every such step."


@dataclass(frozen=True)
class DtypeProblem:
    """Something that goes wrong in one dtype. The level `error` makes that dtype unsafe."""

    level: Level
    module: str
    summary: str
    """A few words for the table of verdicts."""
    message: str
    fix: str = ""
    """A fix other than choosing another dtype, if there is one."""

    def finding(self, is_used: bool, other_dtype: str | None) -> Finding:
        """Turn the problem into a finding, which is an error only if the project may use this dtype.

        `other_dtype` is the one to suggest if the problem has no fix of its own.
        """
        level = self.level
        if level == "error" and not is_used:
            level = "warning"
        fix = self.fix
        if not fix and other_dtype and is_used and level != "note":
            fix = f"wb config set dtype {other_dtype}"
        return Finding(level, self.module, self.message, fix)


def _raised(failure: TrialFailure, dtype: str) -> DtypeProblem:
    consequence = f"so training would stop at once ({failure.detail})"
    if failure.is_constant_overflow:
        message = f"uses a constant, such as a mask's fill, that overflows {dtype}, {consequence}"
        return DtypeProblem("error", failure.module, "a fill overflows", message)
    return DtypeProblem("error", failure.module, "fails", f"fails in {dtype}, {consequence}")


def _failed_backward(module: str, dtype: str, scale: float, reachable: LossScaleRange) -> DtypeProblem:
    message = f"is the first whose gradient is not finite in {dtype}"
    fix = ""
    if DTYPES[dtype].loss_scaling:
        message += f", at the lowest loss scale allowed, {scale_text(scale)}"
        if reachable.lowest > 1:
            fix = "In deepspeed.overrides, set fp16.loss_scale to 0 and fp16.min_loss_scale to 1."
    return DtypeProblem("error", module, "gradients overflow", f"{message}. {_STEP_IS_SKIPPED}", fix)


def _failed_forward(module: str, dtype: str, comparison: DtypeComparison) -> DtypeProblem:
    peak = comparison.peaks.get(module, 0)
    largest = DTYPES[dtype].largest
    if largest < peak < math.inf:
        message = f"overflows {dtype}: it reaches {peak:.3g} in fp32, and {dtype} ends at {largest:.5g}"
        return DtypeProblem("error", module, "activations overflow", f"{message}. {_STEP_IS_SKIPPED}")
    message = f"is the first that is not finite in {dtype}. {_STEP_IS_SKIPPED}"
    return DtypeProblem("error", module, "not finite", message)


def _underflow(comparison: DtypeComparison) -> tuple[str, str] | None:
    """Return the module in which gradients vanish and a clause on the harm, or None if none vanish."""
    modules = comparison.underflowed_modules
    if not modules:
        return None
    harmed = modules[0]
    if len(modules) > 1:
        harmed += f" and {len(modules) - 1} more"
    origin = comparison.underflow_origin or modules[0]
    return origin, f"{harmed} would hardly learn, and no step would be skipped to show it"


def _underflow_problem(
    dtype: str, comparison: DtypeComparison, scale: float, reachable: LossScaleRange
) -> DtypeProblem | None:
    underflow = _underflow(comparison)
    if underflow is None or not DTYPES[dtype].loss_scaling:
        return None
    origin, harm = underflow
    message = (
        f"gradients underflow {dtype} here at {scale_text(scale)}, the highest loss scale that the run "
        f"would reach: {harm}"
    )
    is_fixed = reachable.lowest == reachable.highest
    fix = "In deepspeed.overrides, set fp16.loss_scale to 0." if is_fixed else ""
    return DtypeProblem("error", origin, "gradients underflow", message, fix)


def _precision_problem(dtype: str, comparison: DtypeComparison) -> DtypeProblem | None:
    error = comparison.whole_gradient.error or 0
    if error < GRADIENT_ERROR_WARNING:
        return None
    # Name the first module whose output has drifted, or else the one that adds most to the gradient's error.
    outputs = comparison.errors["output"]
    gradients = comparison.errors["weight_gradient"]
    drifted = [name for name, sums in outputs.items() if (sums.error or 0) > GRADIENT_ERROR_WARNING / 2]
    module = drifted[0] if drifted else max(gradients, key=lambda name: gradients[name].squared_error)
    level: Level = "warning" if error < GRADIENT_ERROR_UNSAFE else "error"
    message = f"loses precision in {dtype}: the whole gradient is {error:.0%} away from fp32's"
    return DtypeProblem(level, module, "gradients are wrong", message)


def _headroom_problem(dtype: str, comparison: DtypeComparison) -> DtypeProblem | None:
    headroom = comparison.least_headroom
    if comparison.highest_module is None or not 1 <= headroom < HEADROOM_NOTE:
        return None
    level: Level = "warning" if headroom < HEADROOM_WARNING else "note"
    message = (
        f"reaches {comparison.highest_peak:,.0f}, and overflows {dtype} if training makes it "
        f"{headroom:.1f} times as large"
    )
    return DtypeProblem(level, comparison.highest_module, "little headroom", message)


def trial_problems(
    dtype: str, comparison: DtypeComparison, trial: Trial, reachable: LossScaleRange
) -> list[DtypeProblem]:
    """List the problems that a trial shows. A trial that failed has just the one."""
    if failure := trial.failure:
        if failure.stage == "raised":
            return [_raised(failure, dtype)]
        if failure.stage == "backward":
            return [_failed_backward(failure.module, dtype, trial.scale, reachable)]
        return [_failed_forward(failure.module, dtype, comparison)]
    underflow = _underflow_problem(dtype, comparison, trial.scale, reachable)
    found = [underflow or _precision_problem(dtype, comparison), _headroom_problem(dtype, comparison)]
    return [problem for problem in found if problem]


def early_underflow_problems(
    dtype: str, at_start: DtypeComparison, start: float, settled: float
) -> list[DtypeProblem]:
    """Warn if gradients underflow at the loss scale `start`, from which a run climbs to `settled`."""
    underflow = _underflow(at_start)
    if underflow is None:
        return []
    origin, harm = underflow
    message = (
        f"gradients underflow {dtype} here while the loss scale climbs from {scale_text(start)} to "
        f"{scale_text(settled)}: until then {harm}"
    )
    fix = f"wb config set deepspeed.overrides.fp16.initial_scale_power {math.log2(settled):.0f}"
    return [DtypeProblem("warning", origin, "starts by underflowing", message, fix)]


def verdict_for(
    dtype: str, comparison: DtypeComparison, trial: Trial, problems: list[DtypeProblem]
) -> Verdict:
    """Sum up one dtype. It is safe unless one of its problems is an error."""
    errors = [problem for problem in problems if problem.level == "error"]
    warnings = [problem for problem in problems if problem.level == "warning"]
    verdict = Verdict(safe=not errors, headroom=comparison.least_headroom, modules=comparison.figures())
    if errors:
        verdict.first_bad_module = errors[0].module
        verdict.problem = errors[0].summary
    elif warnings:
        verdict.problem = warnings[0].summary
    if DTYPES[dtype].loss_scaling:
        verdict.loss_scale = trial.scale
    if not trial.failure:
        verdict.loss = trial.loss
        verdict.gradient_error = comparison.whole_gradient.error
        verdict.underflow = comparison.whole_gradient.underflow
    return verdict


def recommend(verdicts: dict[str, Verdict], native: frozenset[str], device: str) -> tuple[str | None, str]:
    """Return the fastest dtype that has no problem, and a sentence that says why.

    `native` are the dtypes that the `device`, "GPU" or "CPU", has instructions for.
    """
    if not verdicts["fp32"].safe:
        return None, "No dtype is safe: the problem shows in fp32 too."
    # The two are equally fast, and bf16 comes first for its range.
    clean = [name for name in ("bf16", "fp16") if verdicts[name].problem is None]
    if not clean:
        return "fp32", "Use fp32: both 16-bit dtypes have a problem."
    for name in clean:
        if name in native and (device == "GPU" or name == "bf16"):
            return name, f"Use {name}: it is safe, and this {device} computes it natively."
    return "fp32", (
        f"Use fp32 on this {device}, where {clean[0]} is no faster. On a GPU that has {clean[0]}, use that."
    )
