"""Some batches forward and backward in one dtype, and the loss scale that fp16 would settle on."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache

import torch

from workbench.doctor.watch import FORWARD, TensorReading, Watch
from workbench.dtypes import DTYPES
from workbench.library_errors import is_out_of_memory
from workbench.nn.loading import torch_dtype

SAMPLE_SIZE = 8192
"""Elements kept of each tensor, shared out among the batches."""
_MASK_FILL = 1e38


@dataclass(frozen=True)
class TrialBatch:
    loss_sum: Callable[[torch.nn.Module], torch.Tensor]
    terms: int
    """The supervised tokens, or pairs, in that sum."""
    factor: float
    """What training multiplies the sum by: the ranks over the whole step's terms."""


@dataclass(frozen=True)
class Fault:
    module: str
    stage: str
    """forward, backward, or raised."""
    detail: str = ""


@dataclass
class Trial:
    scale: float
    watches: list[Watch] = field(default_factory=list)
    loss: float = 0.0
    fault: Fault | None = None

    @property
    def readings(self) -> list[TensorReading]:
        return [reading for watch in self.watches for reading in watch.readings.values()]

    @property
    def masks(self) -> frozenset[str]:
        """Modules that put out infinity, or the like, on purpose."""
        readings = (r for r in self.readings if r.kind in FORWARD)
        return frozenset(() if self.fault else (r.module for r in readings if not r.peak < _MASK_FILL))


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200].rstrip(".")


def run_trial(
    model: torch.nn.Module,
    passes: Sequence[TrialBatch],
    scale: float = 1.0,
    masks: frozenset[str] = frozenset(),
) -> Trial:
    """It ends at the first batch for which training would skip the step."""
    trial, terms = Trial(scale), max(sum(batch.terms for batch in passes), 1)
    for batch in passes:
        with Watch(model, max(SAMPLE_SIZE // len(passes), 512)) as watch:
            trial.watches.append(watch)
            try:
                loss = batch.loss_sum(model)
                trial.loss += loss.item() / terms
                if is_finite := bool(loss.isfinite()):
                    (loss * (batch.factor * scale)).backward()
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                trial.fault = Fault(watch.running, "raised", first_line(error))
                break
        if is_finite and not watch.first_not_finite("weight_gradient"):
            continue
        if value := watch.first_not_finite(*FORWARD, ignoring=masks):
            trial.fault = Fault(value.module, "forward")
        elif gradient := watch.first_not_finite("input_gradient", "weight_gradient"):
            trial.fault = Fault(gradient.module, "backward")
        else:
            trial.fault = Fault("(loss)", "forward")
        break
    return trial


@dataclass(frozen=True)
class Scaling:
    """The loss scales that a run can have. DeepSpeed halves on an overflow, and doubles after a window."""

    start: float
    lowest: float
    highest: float

    @classmethod
    def of(cls, fp16: dict[str, float], steps: int) -> "Scaling":
        if fixed := float(fp16["loss_scale"]):
            return cls(fixed, fixed, fixed)
        power = fp16["initial_scale_power"]
        doublings = (steps - 1) // max(fp16["loss_scale_window"], 1)
        start, highest = (2.0 ** min(exponent, 100) for exponent in (power, power + doublings))
        return cls(start, min(float(fp16["min_loss_scale"]), start), highest)

    def downwards(self, ceiling: float) -> list[float]:
        scales = (self.highest / 2**halvings for halvings in range(200))
        return [*(scale for scale in scales if self.lowest < scale <= ceiling), self.lowest]


def settle(attempt: Callable[[float], Trial], scaling: Scaling, reference: Trial, dtype: str) -> Trial:
    """The trial at the highest scale that does not overflow, or else at the lowest."""
    readings = (r for r in reference.readings if r.kind not in FORWARD)
    peak = max((reading.peak for reading in readings if math.isfinite(reading.peak)), default=0)
    # fp32 shows which scales must overflow. Lower ones still can, inside a module.
    scales = scaling.downwards(DTYPES[dtype].largest / peak if peak else math.inf)
    attempt = cache(attempt)

    def is_final(scale: float) -> bool:
        fault = attempt(scale).fault
        return fault is None or fault.stage != "backward"

    if likely := next(filter(is_final, scales[:2]), None):
        return attempt(likely)
    if not is_final(scales[-1]):
        return attempt(scales[-1])
    return attempt(scales[bisect_left(scales, True, lo=2, key=is_final)])


def faint(reference: Trial, scale: float, dtype: str) -> list[TensorReading]:
    """The gradients that lie wholly below the dtype's normal numbers at this scale."""
    smallest = torch.finfo(torch_dtype(dtype)).smallest_normal
    return [r for r in reference.readings if r.kind not in FORWARD and 0 < r.peak * scale < smallest]
