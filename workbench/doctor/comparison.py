"""A trial set against the one in fp32, module by module."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from workbench.doctor.report import ModuleFigures
from workbench.doctor.trial import Trial, faint
from workbench.doctor.watch import FORWARD, Kind, TensorReading
from workbench.dtypes import DTYPES

STARVED = 0.25
"""A tensor has underflowed when its zeroed elements held this share of its squared norm."""


@dataclass
class ErrorSums:
    """Sums over whole tensors, estimated from their samples."""

    size: float = 0.0
    wrong: float = 0.0
    lost: float = 0.0
    nonzero: float = 0.0
    zeroed: float = 0.0

    def add(self, exact: TensorReading, rounded: TensorReading, scale: float) -> None:
        if exact.sample is None or rounded.sample is None or exact.count != rounded.count:
            return  # an expert's tokens differ between dtypes
        truth, found = exact.sample.astype(float), rounded.sample.astype(float) / scale
        if not 0 < (seen := float(truth @ truth)) < math.inf:
            return
        is_zeroed, stands_for = (found == 0) & (truth != 0), exact.count / len(truth)
        size = exact.norm**2 if 0 < exact.norm < math.inf else seen * stands_for
        self.size += size
        self.wrong += size * float(np.square(found - truth).sum()) / seen
        self.lost += size * float(np.square(truth[is_zeroed]).sum()) / seen
        self.nonzero += stands_for * int(np.count_nonzero(truth))
        self.zeroed += stands_for * int(is_zeroed.sum())

    @property
    def error(self) -> float | None:
        return math.sqrt(self.wrong / self.size) if self.size else None

    @property
    def underflow(self) -> float | None:
        return self.zeroed / self.nonzero if self.nonzero else None

    @property
    def is_starved(self) -> bool:
        # By weight, not by count: the gradients of unlikely tokens vanish by the million, and harmlessly.
        return self.lost > STARVED * self.size


class DtypeComparison:
    def __init__(self, reference: Trial, trial: Trial, dtype: str) -> None:
        self.largest = DTYPES[dtype].largest
        self.peaks: dict[str, float] = {}
        """In the order in which the modules first have a value."""
        self.tallies: dict[Kind, dict[str, ErrorSums]] = defaultdict(lambda: defaultdict(ErrorSums))
        """Each kind in the order of computation."""
        self.gradient = ErrorSums()
        self.tightest: tuple[float, str | None] = (0.0, None)
        """The highest peak, and the first module to reach it."""
        self._faint = {r.module for r in faint(reference, trial.scale, dtype) if r.kind == "input_gradient"}
        masks = reference.masks
        for reading in reference.readings:
            if reading.kind in FORWARD and reading.module not in masks:
                peak = math.inf if math.isnan(reading.peak) else reading.peak
                self.peaks[reading.module] = max(peak, self.peaks.get(reading.module, 0.0))
                self.tightest = max(self.tightest, (peak, reading.module), key=lambda pair: pair[0])
        if trial is reference:
            return
        for exact, rounded in zip(reference.watches, trial.watches, strict=False):
            for key, reading in exact.readings.items():
                if key in rounded.readings and reading.module not in masks:
                    scale = 1.0 if reading.kind in FORWARD else trial.scale
                    self.tallies[reading.kind][reading.module].add(reading, rounded.readings[key], scale)
                    if reading.kind == "weight_gradient":
                        self.gradient.add(reading, rounded.readings[key], scale)

    def headroom(self, peak: float | None) -> float | None:
        return self.largest / peak if peak else None

    @property
    def least_headroom(self) -> float:
        return self.headroom(self.tightest[0]) or (0.0 if self.tightest[0] else math.inf)

    @property
    def starved(self) -> list[str]:
        """The modules whose weights' gradients have underflowed."""
        return [module for module, tally in self.tallies["weight_gradient"].items() if tally.is_starved]

    @property
    def vanishing_point(self) -> str | None:
        """On the way back, the first module to pass on a gradient that the dtype can hardly hold."""
        passed_on = self.tallies["input_gradient"].items()
        return next(
            (module for module, tally in passed_on if tally.is_starved or module in self._faint), None
        )

    def figures(self) -> dict[str, ModuleFigures]:
        def of(module: str) -> ModuleFigures:
            output = self.tallies["output"].get(module, ErrorSums())
            weights = self.tallies["weight_gradient"].get(module, ErrorSums())
            peak = self.peaks.get(module)
            return ModuleFigures(peak, self.headroom(peak), output.error, weights.error, weights.underflow)

        return {module: of(module) for module in [*self.peaks, *self.tallies["weight_gradient"]]}
