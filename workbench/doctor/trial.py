"""Runs a trial: a few micro-batches, forward and backward, in one dtype and at one loss scale.

It also finds the loss scale that DeepSpeed would settle on in fp16, by running trials at several.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

import torch

from workbench.doctor.watch import ACTIVATIONS, TensorReading, TensorWatch
from workbench.dtypes import DTYPES
from workbench.library_errors import first_line, is_out_of_memory
from workbench.nn.loading import torch_dtype

SAMPLE_SIZE = 8192
"""How many elements a trial keeps of each tensor, divided among its micro-batches."""
_MIN_SAMPLE_SIZE = 512
_MASK_FILL = 1e38
"""An fp32 activation as large as this is taken for the fill of an attention mask."""
_MAX_SCALE_EXPONENT = 100
"""A long run could double its loss scale often enough to overflow a Python float."""


@dataclass(frozen=True)
class TrialBatch:
    """One micro-batch, ready to be run on the model in any dtype."""

    loss_sum: Callable[[torch.nn.Module], torch.Tensor]
    """Runs a model on the micro-batch, and returns the sum of the loss's terms."""
    term_count: int
    """How many terms that sum has: tokens in the loss mask, or preference pairs."""
    loss_weight: float
    """What training multiplies the sum by before the backward pass: ranks / terms in the whole step."""


@dataclass(frozen=True)
class TrialFailure:
    """Where a trial first stopped being finite, or raised an exception."""

    module: str
    stage: Literal["forward", "backward", "raised"]
    detail: str = ""
    """The first line of the exception."""
    is_constant_overflow: bool = False
    """Whether the exception is about a constant that the dtype cannot hold."""


@dataclass
class Trial:
    """What `run_trial` observed."""

    scale: float
    """The loss scale. The gradients in the readings are multiplied by it."""
    watches: list[TensorWatch] = field(default_factory=list)
    """One for each micro-batch that was run."""
    loss: float = 0.0
    """The mean of the loss's terms."""
    failure: TrialFailure | None = None

    @property
    def readings(self) -> list[TensorReading]:
        """The readings of all micro-batches, in the order of computation."""
        return [reading for watch in self.watches for reading in watch.readings.values()]

    @property
    def gradients(self) -> list[TensorReading]:
        """The readings that the backward passes produced."""
        return [reading for reading in self.readings if reading.kind not in ACTIVATIONS]

    @property
    def mask_modules(self) -> frozenset[str]:
        """The modules that handle infinite or huge values though the trial succeeds, as masking does."""
        if self.failure:
            return frozenset()
        activations = [reading for reading in self.readings if reading.kind in ACTIVATIONS]
        return frozenset(reading.module for reading in activations if not reading.peak < _MASK_FILL)


def is_constant_overflow(error: Exception) -> bool:
    """Whether torch refused a constant that the dtype cannot hold, as in `masked_fill(mask, -1e9)` in fp16.

    torch raises a plain RuntimeError, so only the text tells. A test provokes the real error.
    """
    return "without overflow" in str(error)


def _first_not_finite(watch: TensorWatch, mask_modules: frozenset[str]) -> TrialFailure:
    if activation := watch.first_not_finite(*ACTIVATIONS, ignoring=mask_modules):
        return TrialFailure(activation.module, "forward")
    if gradient := watch.first_not_finite("input_gradient", "weight_gradient"):
        return TrialFailure(gradient.module, "backward")
    return TrialFailure("(loss)", "forward")


def run_trial(
    model: torch.nn.Module,
    batches: Sequence[TrialBatch],
    scale: float = 1.0,
    mask_modules: frozenset[str] = frozenset(),
) -> Trial:
    """Run the micro-batches, up to the first for which training would skip the step or crash.

    `mask_modules` come from the trial in fp32. They are never named as the place of a failure.
    """
    trial = Trial(scale)
    term_count = max(sum(batch.term_count for batch in batches), 1)
    for batch in batches:
        with TensorWatch(model, max(SAMPLE_SIZE // len(batches), _MIN_SAMPLE_SIZE)) as watch:
            trial.watches.append(watch)
            try:
                loss = batch.loss_sum(model)
                watch.end_forward()
                trial.loss += loss.item() / term_count
                is_finite = bool(loss.isfinite())
                if is_finite:
                    (loss * (batch.loss_weight * scale)).backward()
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                trial.failure = TrialFailure(
                    watch.running_module, "raised", first_line(error), is_constant_overflow(error)
                )
                break
        if not is_finite or watch.first_not_finite("weight_gradient"):
            trial.failure = _first_not_finite(watch, mask_modules)
            break
    return trial


@dataclass(frozen=True)
class LossScaleRange:
    """The loss scales that a run can reach.

    DeepSpeed halves the scale when a gradient overflows, and doubles it after a window of steps without one.
    """

    start: float
    lowest: float
    highest: float

    @classmethod
    def of(cls, fp16: dict[str, float], steps: int) -> "LossScaleRange":
        """Work out the range for a run of `steps` from the `fp16` section of its DeepSpeed config."""
        fixed = float(fp16["loss_scale"])
        if fixed:
            return cls(fixed, fixed, fixed)
        exponent = fp16["initial_scale_power"]
        doublings = (steps - 1) // max(fp16["loss_scale_window"], 1)
        start = 2.0 ** min(exponent, _MAX_SCALE_EXPONENT)
        highest = 2.0 ** min(exponent + doublings, _MAX_SCALE_EXPONENT)
        return cls(start, min(float(fp16["min_loss_scale"]), start), highest)

    def descending(self, ceiling: float) -> list[float]:
        """List the reachable scales from `ceiling` downwards. The lowest is always included."""
        scales = (self.highest / 2**halvings for halvings in range(2 * _MAX_SCALE_EXPONENT))
        return [scale for scale in scales if self.lowest < scale <= ceiling] + [self.lowest]


UNSCALED = LossScaleRange(1, 1, 1)
"""The range of a dtype that needs no loss scaling."""


def settle_loss_scale(
    run_at: Callable[[float], Trial], reachable: LossScaleRange, fp32_trial: Trial, dtype: str
) -> Trial:
    """Return the trial at the highest loss scale at which no gradient overflows, or else at the lowest."""
    peak = max((reading.peak for reading in fp32_trial.gradients if math.isfinite(reading.peak)), default=0)
    # The peak in fp32 rules out the scales that must overflow. Lower ones still can, inside a module.
    scales = reachable.descending(DTYPES[dtype].largest / peak if peak else math.inf)
    run_at = cache(run_at)

    def is_low_enough(scale: float) -> bool:
        failure = run_at(scale).failure
        return failure is None or failure.stage != "backward"  # no scale mends a forward pass

    # Each trial is slow, and one of the first two scales nearly always does, so try those before bisecting.
    for scale in scales[:2]:
        if is_low_enough(scale):
            return run_at(scale)
    if not is_low_enough(scales[-1]):
        return run_at(scales[-1])
    return run_at(scales[bisect_left(scales, True, lo=2, key=is_low_enough)])


def subnormal_gradients(fp32_trial: Trial, scale: float, dtype: str) -> list[TensorReading]:
    """List the gradients whose every element would lie below the dtype's normal numbers at this scale."""
    smallest = torch.finfo(torch_dtype(dtype)).smallest_normal
    return [reading for reading in fp32_trial.gradients if 0 < reading.peak * scale < smallest]
