"""What the doctor found, as plain data. `--json` prints it as it stands."""

import math
from dataclasses import dataclass, field
from typing import Literal

from workbench.findings import Finding

TORCH = "torch.nn.MultiheadAttention"


def power(scale: float) -> str:
    exponent = math.log2(scale)
    return f"2^{exponent:.0f}" if exponent.is_integer() and exponent > 0 else f"{scale:g}"


@dataclass(frozen=True)
class ModuleFigures:
    """Errors are ‖x - x₃₂‖₂ / ‖x₃₂‖₂. None: the module has no such tensor, or it was not computed."""

    peak: float | None = None
    """The largest magnitude that it computes in fp32."""
    headroom: float | None = None
    """The dtype's largest value over that peak."""
    output_error: float | None = None
    gradient_error: float | None = None
    underflow: float | None = None
    """The share of its weights' gradients that are zero, and are not in fp32."""


@dataclass
class Verdict:
    safe: bool = True
    first_bad_module: str | None = None
    problem: str | None = None
    """In a few words; a finding has the rest."""
    loss: float | None = None
    loss_scale: float | None = None
    gradient_error: float | None = None
    underflow: float | None = None
    headroom: float | None = None
    modules: dict[str, ModuleFigures] = field(default_factory=dict)


@dataclass(frozen=True)
class AttentionProbe:
    implementation: str
    dtype: str
    mask: str
    padding: str
    """right, left, or all: a row with no token at all."""
    result: Literal["ok", "nan", "fill overflows", "rejected"]
    module: str | None = None
    detail: str | None = None


@dataclass(frozen=True)
class Machine:
    devices: list[str]
    native_dtypes: list[str]
    memory_bytes: int
    disk_free_bytes: int
    versions: dict[str, str | None]
    compilers: dict[str, str | None]
    """The path of each tool that DeepSpeed builds its operators with."""


@dataclass(frozen=True)
class Replay:
    run: str
    step: int
    dtype: str
    loss: float
    """The step's, as it came out here. DPO, PPO and GRPO have only a stand-in for theirs."""
    cause: Literal["dtype", "rows", "weights"] | None
    """None: the step does not fail here."""
    rows: list[dict[str, str | int]]
    """The file and line of each row that fails on its own."""


@dataclass
class DoctorReport:
    model: str
    data: str
    objective: str
    batches: int
    tokens: int
    machine: Machine
    dtypes: dict[str, Verdict]
    attention: list[AttentionProbe]
    recommended: str | None
    recommendation: str
    findings: list[Finding]
    replay: Replay | None = None
