"""Why a step was not finite: the dtype, particular rows, or the weights."""

import math
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from statistics import median
from typing import Literal

from workbench.data.dataset import Example
from workbench.doctor.report import Verdict, power
from workbench.doctor.verdict import NOTABLE_HEADROOM
from workbench.findings import Finding

Cause = Literal["dtype", "rows", "weights"]
MOST_LISTED = 8


@dataclass(frozen=True)
class RowTrial:
    example: Example
    fails: bool
    """On its own, in the run's dtype, with no loss scale."""
    headroom: float


@dataclass(frozen=True)
class Evidence:
    step: int
    dtype: str
    scale: float
    module: str | None
    """The first that is not finite. None if the step does not fail here."""
    fails_unscaled: bool
    is_partial: bool
    """Under ppo and grpo only the policy is replayed."""
    rows: list[RowTrial]
    """The step's, and a few others of the data."""
    losses: list[tuple[float, float]]
    """Some rows' in fp32: with the weights that the run started from, and with its last ones."""
    verdicts: dict[str, Verdict]

    @property
    def failing(self) -> list[tuple[str, int]]:
        return sorted({(row.example.file, row.example.line) for row in self.rows if row.fails})

    @property
    def other_dtype(self) -> str | None:
        return next(
            (name for name in ("bf16", "fp32") if name != self.dtype and self.verdicts[name].safe), None
        )


def _divergence(losses: list[tuple[float, float]]) -> tuple[float, float] | None:
    """The typical loss at the start and now, if nearly every row has got much worse."""
    losses = [(then, math.inf if math.isnan(now) else now) for then, now in losses if math.isfinite(then)]
    if not losses or sum(now > 2 * then + 1 for then, now in losses) < 0.8 * len(losses):
        return None
    return median(then for then, _ in losses), median(now for _, now in losses)


def _listed(places: list[tuple[str, int]]) -> str:
    files = groupby(places[:MOST_LISTED], key=itemgetter(0))
    more = f" and {len(places) - MOST_LISTED} more" if places[MOST_LISTED:] else ""
    return "; ".join(f"{file}:{', '.join(str(line) for _, line in own)}" for file, own in files) + more


def blame(evidence: Evidence) -> tuple[Cause | None, Finding]:
    step, dtype, rows, failing = f"step {evidence.step}", evidence.dtype, evidence.rows, evidence.failing
    module, other = evidence.module or step, evidence.other_dtype

    def error(message: str, fix: str) -> Finding:
        return Finding("error", module, message, fix)

    if losses := _divergence(evidence.losses):
        now = f"{losses[1]:,.1f}" if math.isfinite(losses[1]) else "not finite"
        return "weights", error(
            f"the weights had diverged by {step}: even in fp32 a typical row's loss is {now}, and it was "
            f"{losses[0]:,.1f} with the weights that the run started from. Another dtype would not help",
            "Lower train.lr or lengthen train.warmup, and start again, or resume from before the loss rose.",
        )
    if evidence.module is None:
        return None, Finding(
            "warning",
            step,
            f"is finite here in {dtype}, so these weights, rows and dtype do not explain the failure",
            "The rewards, the reference and the critic are not replayed. See which is not finite in "
            "`wb runs show --csv`."
            if evidence.is_partial
            else "Repeat this on the machine that ran it. If it passes there, suspect a device, or the "
            "exchange of gradients between ranks.",
        )
    if not evidence.fails_unscaled:
        return "dtype", error(
            f"the loss scale is to blame: the gradients of {step} overflow {dtype} at "
            f"{power(evidence.scale)}, and are finite at a lower one",
            "In deepspeed.overrides, lower fp16.initial_scale_power, with fp16.loss_scale at 0 and "
            "fp16.min_loss_scale at 1.",
        )
    # A row that only just passes shows a model at the edge of the dtype, not a bad row beside it.
    sound = [row for row in rows if not row.fails and row.headroom >= NOTABLE_HEADROOM]
    if failing and sound and (other is None or len(sound) >= len(rows) / 4):
        return "rows", error(
            f"particular rows are to blame. Of {len(rows)} that were tried, "
            f"these stop being finite here in {dtype}: {_listed(failing)}",
            "Look at those rows and what they share, and correct or remove all that are like them."
            + (f" Or set dtype to {other}, in which they are finite." if other else ""),
        )
    if other:
        return "dtype", error(
            f"the dtype is to blame: {step} stops being finite here in {dtype}, and is sound in {other} with "
            "the same weights and rows",
            f"wb config set dtype {other}",
        )
    return "weights", error(
        f"the weights are to blame: {step} stops being finite here, in every dtype and for every row",
        "Check the weights that the run started from with `wb inspect`. If they are sound, lower train.lr.",
    )
