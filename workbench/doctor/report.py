"""What the doctor found, as plain data that needs no torch. The field names are the keys of `--json`."""

import math
from dataclasses import dataclass, field
from typing import Literal

from workbench.findings import Finding

TORCH_ATTENTION = "torch.nn.MultiheadAttention"
"""The `implementation` of the probes that test torch's attention layer instead of the model's."""

ProbeResult = Literal["ok", "nan", "fill overflows", "rejected"]
"""How attention fared under a mask. The fill is the large negative number that hides a position."""
Cause = Literal["dtype", "rows", "weights"]
"""Why a step was not finite: the dtype or its loss scale, particular rows of the data, or the weights."""


def scale_text(scale: float) -> str:
    """Write a loss scale as a power of two, such as `2^16`, if it is one."""
    exponent = math.log2(scale)
    if exponent.is_integer() and exponent > 0:
        return f"2^{exponent:.0f}"
    return f"{scale:g}"


@dataclass(frozen=True)
class ModuleFigures:
    """One module's figures in one dtype. None: the module has no such tensor, or it was not computed."""

    peak: float | None = None
    """The largest magnitude that the module computes in fp32."""
    headroom: float | None = None
    """The dtype's largest value divided by that peak. Below 1, the module overflows."""
    output_error: float | None = None
    """The relative error of its output against fp32: ‖x - x₃₂‖₂ / ‖x₃₂‖₂."""
    gradient_error: float | None = None
    """The same error, of its weights' gradients."""
    underflow: float | None = None
    """Of its weights' gradients that are not zero in fp32, the share that is zero in this dtype."""


@dataclass
class Verdict:
    """Whether one dtype is safe, with the figures for the whole model. `ModuleFigures` defines them."""

    safe: bool = True
    first_bad_module: str | None = None
    """The module that makes the dtype unsafe."""
    problem: str | None = None
    """The worst error or warning, in a few words. A finding has the full text."""
    loss: float | None = None
    loss_scale: float | None = None
    """In fp16, the loss scale that the figures were taken at."""
    gradient_error: float | None = None
    underflow: float | None = None
    headroom: float | None = None
    """The least headroom of any module."""
    modules: dict[str, ModuleFigures] = field(default_factory=dict)


@dataclass(frozen=True)
class AttentionProbe:
    """The result of running one attention implementation on one padded row."""

    implementation: str
    dtype: str
    mask: str
    """The kind of attention mask, such as `boolean` or `additive`."""
    padding: str
    """Where the row is padded: `right`, `left`, or `all` for a row with no real token."""
    result: ProbeResult
    module: str | None = None
    """The module in which it failed."""
    detail: str | None = None
    """The first line of the exception, if one was raised."""


@dataclass(frozen=True)
class Machine:
    """The hardware and software that the doctor ran on."""

    devices: list[str]
    native_dtypes: list[str]
    """The dtypes that the device has instructions for."""
    memory_bytes: int
    disk_free_bytes: int
    versions: dict[str, str | None]
    """The version of Python, followed by those of the libraries."""
    compilers: dict[str, str | None]
    """The path of each tool that DeepSpeed builds its operators with, or None if it is missing."""


@dataclass(frozen=True)
class Replay:
    """The result of repeating the step on which a run failed."""

    run: str
    step: int
    dtype: str
    loss: float
    """The step's loss in the replay. It is not the run's own if the objective samples, which is replayed with
    a stand-in loss, or has a reference model, for which the policy stands in."""
    cause: Cause | None
    """None if the step does not fail on this machine."""
    rows: list[dict[str, str | int]]
    """If the cause is `rows`, the file and line of each row that fails on its own."""


@dataclass
class DoctorReport:
    """Everything that `wb doctor` prints."""

    model: str
    data: str
    objective: str
    batches: int
    """How many micro-batches were run in each dtype."""
    tokens: int
    """How many tokens they hold."""
    machine: Machine
    dtypes: dict[str, Verdict]
    attention: list[AttentionProbe]
    recommended: str | None
    """The dtype to use on this machine. None if no dtype would help."""
    recommendation: str
    """The conclusion, as a sentence."""
    findings: list[Finding]
    replay: Replay | None = None
