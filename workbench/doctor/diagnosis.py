"""Decides why a step was not finite: the dtype, particular rows of the data, or the weights.

`replay` gathers the evidence. This module only weighs it.
"""

import math
from dataclasses import dataclass
from statistics import median

from workbench.data.dataset import Example
from workbench.doctor.report import Cause, Verdict, scale_text
from workbench.doctor.verdict import HEADROOM_NOTE
from workbench.findings import Finding

MAX_LISTED_ROWS = 8
DIVERGED_SHARE = 0.8
"""The weights have diverged if this share of the rows has more than twice its first loss, plus 1."""


@dataclass(frozen=True)
class RowTrial:
    """How one row of the data fared in the run's dtype."""

    example: Example
    fails: bool
    """Whether it is not finite on its own, with no loss scale."""
    headroom: float
    """The least headroom of any module, in the micro-batch that it was last run in."""


@dataclass(frozen=True)
class Evidence:
    """What the replay of a failed step showed."""

    step: int
    dtype: str
    loss_scale: float
    failed_module: str | None
    """The first module that is not finite. None if the step does not fail on this machine."""
    fails_unscaled: bool
    """Whether the step also fails at a loss scale of 1."""
    is_policy_only: bool
    """Whether the objective samples, in which case its rewards and other models are not replayed."""
    rows: list[RowTrial]
    """The step's rows, and a few others of the data."""
    losses: list[tuple[float, float]]
    """Some rows' losses in fp32: with the weights that the run started from, and with its last ones."""
    verdicts: dict[str, Verdict]
    """The verdict on each dtype, for the micro-batches that failed."""

    @property
    def failing_rows(self) -> list[tuple[str, int]]:
        """The file and line of each row that fails on its own, sorted."""
        return sorted({(row.example.file, row.example.line) for row in self.rows if row.fails})

    @property
    def safe_dtype(self) -> str | None:
        """Another dtype in which the step is safe, bf16 for preference."""
        for name in ("bf16", "fp32"):
            if name != self.dtype and self.verdicts[name].safe:
                return name
        return None


def _divergence(losses: list[tuple[float, float]]) -> tuple[float, float] | None:
    """Return the median loss at the start and at the end, if nearly every row has got much worse."""
    first_losses, last_losses = [], []
    for first, last in losses:
        if math.isfinite(first):
            first_losses.append(first)
            last_losses.append(math.inf if math.isnan(last) else last)
    worse = sum(last > 2 * first + 1 for first, last in zip(first_losses, last_losses, strict=True))
    if not first_losses or worse < DIVERGED_SHARE * len(first_losses):
        return None
    return median(first_losses), median(last_losses)


def _rows_are_the_cause(evidence: Evidence) -> bool:
    """Whether some rows fail while enough others pass. If no other dtype is safe, one that passes will do."""
    # A row that only just passes shows a model at the edge of the dtype, not a bad row beside it.
    healthy = [row for row in evidence.rows if not row.fails and row.headroom >= HEADROOM_NOTE]
    if not evidence.failing_rows or not healthy:
        return False
    return evidence.safe_dtype is None or len(healthy) >= len(evidence.rows) / 4


def _rows_text(rows: list[tuple[str, int]]) -> str:
    """Write rows as in `a.jsonl:3, 7; b.jsonl:2 and 5 more`."""
    lines_by_file: dict[str, list[str]] = {}
    for file, line in rows[:MAX_LISTED_ROWS]:
        lines_by_file.setdefault(file, []).append(str(line))
    text = "; ".join(f"{file}:{', '.join(lines)}" for file, lines in lines_by_file.items())
    if len(rows) > MAX_LISTED_ROWS:
        text += f" and {len(rows) - MAX_LISTED_ROWS} more"
    return text


def _not_reproduced(evidence: Evidence) -> Finding:
    message = (
        f"is finite here in {evidence.dtype}, so these weights, rows and dtype do not explain the failure"
    )
    if evidence.is_policy_only:
        fix = (
            "The rewards and the models other than the policy are not replayed. See which metric is not "
            "finite in `wb runs show --csv`."
        )
    else:
        fix = (
            "Repeat this on the machine that ran it. If it passes there, suspect a device, or the "
            "exchange of gradients between ranks."
        )
    return Finding("warning", f"step {evidence.step}", message, fix)


def diagnose(evidence: Evidence) -> tuple[Cause | None, Finding]:
    """Return the cause of the failure, and the finding that explains it. The first cause that fits wins."""
    step = f"step {evidence.step}"
    dtype = evidence.dtype
    safe_dtype = evidence.safe_dtype
    where = evidence.failed_module or step

    if divergence := _divergence(evidence.losses):
        first, last = divergence
        last_text = f"{last:,.1f}" if math.isfinite(last) else "not finite"
        message = (
            f"the weights had diverged by {step}: even in fp32 a typical row's loss is {last_text}, and it "
            f"was {first:,.1f} with the weights that the run started from. Another dtype would not help"
        )
        fix = "Lower train.lr or lengthen train.warmup, and start again, or resume from before the loss rose."
        return "weights", Finding("error", where, message, fix)

    if evidence.failed_module is None:
        return None, _not_reproduced(evidence)

    if not evidence.fails_unscaled:
        message = (
            f"the loss scale is to blame: the gradients of {step} overflow {dtype} at "
            f"{scale_text(evidence.loss_scale)}, and are finite at a lower one"
        )
        fix = (
            "In deepspeed.overrides, lower fp16.initial_scale_power, with fp16.loss_scale at 0 and "
            "fp16.min_loss_scale at 1."
        )
        return "dtype", Finding("error", where, message, fix)

    if _rows_are_the_cause(evidence):
        message = (
            f"particular rows are to blame. Of {len(evidence.rows)} that were tried, "
            f"these stop being finite here in {dtype}: {_rows_text(evidence.failing_rows)}"
        )
        fix = "Look at those rows and what they share, and correct or remove all that are like them."
        if safe_dtype:
            fix += f" Or set dtype to {safe_dtype}, in which they are finite."
        return "rows", Finding("error", where, message, fix)

    if safe_dtype:
        message = (
            f"the dtype is to blame: {step} stops being finite here in {dtype}, and is sound in {safe_dtype} "
            "with the same weights and rows"
        )
        return "dtype", Finding("error", where, message, f"wb config set dtype {safe_dtype}")

    message = f"the weights are to blame: {step} stops being finite here, in every dtype and for every row"
    fix = "Check the weights that the run started from with `wb inspect`. If they are sound, lower train.lr."
    return "weights", Finding("error", where, message, fix)
