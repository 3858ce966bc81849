"""Compares a trial in one dtype with the trial in fp32, module by module."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from workbench.doctor.report import ModuleFigures
from workbench.doctor.trial import Trial, subnormal_gradients
from workbench.doctor.watch import ACTIVATIONS, TensorKind, TensorReading
from workbench.dtypes import DTYPES

MAX_ZEROED_NORM_SHARE = 0.25
"""A tensor has underflowed if the elements that became zero held more than this share of its squared norm."""


@dataclass
class ErrorSums:
    """Sums over the elements of one or more tensors, estimated from their samples.

    Below, x is an element in fp32, and y is the same element in the other dtype, divided by the loss scale.
    """

    squared_norm: float = 0.0
    """Σ x²"""
    squared_error: float = 0.0
    """Σ (y - x)²"""
    squared_norm_zeroed: float = 0.0
    """Σ x² where y = 0"""
    nonzero_count: float = 0.0
    """The number of elements with x ≠ 0."""
    zeroed_count: float = 0.0
    """The number of elements with x ≠ 0 and y = 0."""

    def add(self, exact: TensorReading, rounded: TensorReading, scale: float) -> None:
        """Add one tensor, given its readings in fp32 and in the other dtype at this loss scale."""
        # The sizes differ where a mixture of experts routes a token differently in the two dtypes.
        if exact.sample is None or rounded.sample is None or exact.count != rounded.count:
            return
        x = exact.sample.astype(float)
        y = rounded.sample.astype(float) / scale
        sample_squares = float(x @ x)
        if not 0 < sample_squares < math.inf:
            return
        is_zeroed = (y == 0) & (x != 0)
        elements_per_sample = exact.count / len(x)
        has_exact_norm = 0 < exact.norm < math.inf
        squared_norm = exact.norm**2 if has_exact_norm else sample_squares * elements_per_sample
        # The sample gives each sum as a share of the squared norm, which then weights this tensor.
        self.squared_norm += squared_norm
        self.squared_error += squared_norm * float(np.square(y - x).sum()) / sample_squares
        self.squared_norm_zeroed += squared_norm * float(np.square(x[is_zeroed]).sum()) / sample_squares
        self.nonzero_count += elements_per_sample * int(np.count_nonzero(x))
        self.zeroed_count += elements_per_sample * int(is_zeroed.sum())

    @property
    def error(self) -> float | None:
        """The relative error ‖y - x‖₂ / ‖x‖₂, or None if nothing was added."""
        return math.sqrt(self.squared_error / self.squared_norm) if self.squared_norm else None

    @property
    def underflow(self) -> float | None:
        """The share, by count, of nonzero elements that became zero. It is reported, and decides nothing."""
        return self.zeroed_count / self.nonzero_count if self.nonzero_count else None

    @property
    def has_underflowed(self) -> bool:
        """Whether the elements that became zero held enough of the squared norm to harm training."""
        # The count would mislead: the gradients of unlikely tokens vanish by the million, and harmlessly.
        return self.squared_norm_zeroed > MAX_ZEROED_NORM_SHARE * self.squared_norm


class DtypeComparison:
    """The headroom, errors and underflow of every module in one dtype.

    The peaks come from `fp32_trial`. If `trial` is that same object, only the headroom is worked out.
    """

    def __init__(self, fp32_trial: Trial, trial: Trial, dtype: str) -> None:
        self._largest = DTYPES[dtype].largest
        self.peaks: dict[str, float] = {}
        """Each module's largest activation, in the order of computation."""
        self.highest_peak = 0.0
        self.highest_module: str | None = None
        """The first module to reach `highest_peak`."""
        self.errors: dict[TensorKind, dict[str, ErrorSums]] = defaultdict(lambda: defaultdict(ErrorSums))
        """For each kind of tensor, the sums of each module, in the order of computation."""
        self.whole_gradient = ErrorSums()
        """The sums over the gradients of all weights."""
        subnormal = subnormal_gradients(fp32_trial, trial.scale, dtype)
        self._subnormal_modules = {each.module for each in subnormal if each.kind == "input_gradient"}
        self._mask_modules = fp32_trial.mask_modules
        self._find_peaks(fp32_trial)
        if trial is not fp32_trial:
            self._sum_errors(fp32_trial, trial)

    def _find_peaks(self, fp32_trial: Trial) -> None:
        for reading in fp32_trial.readings:
            if reading.kind not in ACTIVATIONS or reading.module in self._mask_modules:
                continue
            peak = math.inf if math.isnan(reading.peak) else reading.peak
            self.peaks[reading.module] = max(peak, self.peaks.get(reading.module, 0.0))
            if peak > self.highest_peak:
                self.highest_peak = peak
                self.highest_module = reading.module

    def _sum_errors(self, fp32_trial: Trial, trial: Trial) -> None:
        # A trial that failed has fewer micro-batches, and fewer readings in its last.
        for exact_watch, rounded_watch in zip(fp32_trial.watches, trial.watches, strict=False):
            for key, exact in exact_watch.readings.items():
                rounded = rounded_watch.readings.get(key)
                if rounded is None or exact.module in self._mask_modules:
                    continue
                scale = 1.0 if exact.kind in ACTIVATIONS else trial.scale
                self.errors[exact.kind][exact.module].add(exact, rounded, scale)
                if exact.kind == "weight_gradient":
                    self.whole_gradient.add(exact, rounded, scale)

    @property
    def least_headroom(self) -> float:
        """The dtype's largest value divided by the largest activation of any module."""
        return self._largest / self.highest_peak if self.highest_peak else math.inf

    @property
    def underflowed_modules(self) -> list[str]:
        """The modules whose weights' gradients have underflowed."""
        return [module for module, sums in self.errors["weight_gradient"].items() if sums.has_underflowed]

    @property
    def underflow_origin(self) -> str | None:
        """The first module of the backward pass to hand on a gradient that the dtype can hardly hold."""
        for module, sums in self.errors["input_gradient"].items():
            if sums.has_underflowed or module in self._subnormal_modules:
                return module
        return None

    def figures(self) -> dict[str, ModuleFigures]:
        """Return each module's figures for the report."""
        figures = {}
        for module in [*self.peaks, *self.errors["weight_gradient"]]:
            output = self.errors["output"].get(module, ErrorSums())
            gradient = self.errors["weight_gradient"].get(module, ErrorSums())
            peak = self.peaks.get(module)
            headroom = self._largest / peak if peak else None
            figures[module] = ModuleFigures(peak, headroom, output.error, gradient.error, gradient.underflow)
        return figures
