"""The checks on a checkpoint's measured tensors. Only an error fails `wb inspect --check`.

Every finding about a checkpoint, here and in the readers, has a code. Findings with the same code say the
same thing of different tensors, and are shown on one line under the first one's message. So a detail that can
differ between tensors has to be in the code too, after a colon: `reshaped:[2] to [3]`.
"""

from collections.abc import Callable, Sequence

from workbench.findings import Finding
from workbench.tensors.cast import Cast
from workbench.tensors.checkpoint import Checkpoint, Tensor
from workbench.tensors.diff import Pairing
from workbench.tensors.elements import ELEMENTS
from workbench.tensors.rows import TensorRow

PLACEHOLDER = "empty: a ZeRO-3 placeholder, saved without gathering the weights"
"""The message for a weight without elements. To recognise that finding, use its code, `placeholder`."""


def missing_shards(checkpoint: Checkpoint) -> list[Finding]:
    """Return an error for each shard that should be there and is not."""
    return [Finding("error", str(path), "missing shard", code="missing-shard") for path in checkpoint.missing]


def _is_zero_matrix(row: TensorRow) -> bool:
    """Tell whether a float matrix is all zeros. For a bias or an integer buffer that would be normal."""
    stats = row.measures.stats
    if not stats.count or stats.zeros < stats.count:
        return False
    long_axes = [size for size in row.shape or () if size > 1]
    return len(long_axes) > 1 and ELEMENTS[row.dtype].is_float


def _zero_matrix_finding(name: str, state: str) -> Finding:
    """Report a matrix of zeros: as an error, unless it is an optimizer's moment or LoRA starts it at zero."""
    if state.startswith("exp_avg") or "exp_avg" in name or "momentum_buffer" in name:
        return Finding("warning", name, "all zeros: no gradient has reached it", code="zero-moment")
    if "lora_B" in name or "lora_embedding_A" in name:
        message = "all zeros, as LoRA starts: untrained, it changes nothing"
        return Finding("warning", name, message, code="zero-lora")
    return Finding("error", name, "a weight matrix of all zeros", code="zero-weight")


def _check_empty(rows: Sequence[TensorRow]) -> list[Finding]:
    """Report the tensors without elements.

    An empty buffer is harmless. But ZeRO-3 leaves an empty placeholder for each parameter that it has
    partitioned, so if a weight or a bias is empty, or everything is, every empty tensor counts as an error.
    """
    names = [row.name for row in rows if not row.measures.stats.count]
    if len(names) == len(rows) or any("weight" in name or "bias" in name for name in names):
        return [Finding("error", name, PLACEHOLDER, code="placeholder") for name in names]
    return [Finding("note", name, "empty", code="empty") for name in names]


def check_tensors(checkpoint: Checkpoint, rows: Sequence[TensorRow], cast: Cast | None) -> list[Finding]:
    """List what is wrong with a checkpoint's measured tensors, `rows`, and what its reader noticed."""
    findings = missing_shards(checkpoint)
    if not rows and not findings:
        message = "holds no tensors that wb can read"
        findings.append(Finding("error", checkpoint.where, message, code="no-tensors"))
    for row in rows:
        if row.measures.stats.nan:
            findings.append(Finding("error", row.name, "holds NaN", code="nan"))
        if row.measures.stats.inf:
            findings.append(Finding("error", row.name, "holds infinity", code="inf"))
        if cast and row.measures.overflow:
            message = f"values would overflow in {cast.element.short}"
            findings.append(Finding("error", row.name, message, code="overflow"))
        if cast and row.measures.underflow:
            message = f"values would vanish in {cast.element.short}"
            findings.append(Finding("warning", row.name, message, code="underflow"))
        if _is_zero_matrix(row):
            findings.append(_zero_matrix_finding(row.name, checkpoint.state))
    return [*findings, *_check_empty(rows), *checkpoint.findings]


def _check_change(row: TensorRow, partner: Tensor | None) -> Finding | None:
    change = row.measures.change
    if partner is None:
        return Finding("warning", row.name, "missing from the other checkpoint", code="only-here")
    if change is None:  # tensors of different shapes are not compared
        shapes = f"{list(partner.shape)} to {list(row.shape or ())}"
        return Finding("warning", row.name, f"reshaped from {shapes}", code=f"reshaped:{shapes}")
    if change.moved:
        return None
    if change.changed:
        dtype = partner.element.short
        message = f"did not move, but for rounding from {dtype}"
        return Finding("note", row.name, message, code=f"rounded:{dtype}")
    return Finding("note", row.name, "did not move", code="unchanged")


def check_changes(
    rows: Sequence[TensorRow], other: Checkpoint, pairing: Pairing, is_selected: Callable[[str], bool]
) -> list[Finding]:
    """List the tensors that did not move, changed their shape, or are in only one of two checkpoints.

    `is_selected` applies the user's filter to the names that only `other` has.
    """
    findings = missing_shards(other)
    for row in rows:
        if finding := _check_change(row, pairing.partners.get(row.name)):
            findings.append(finding)
    for name in filter(is_selected, pairing.only_in_other):
        message = "missing here, but in the other checkpoint"
        findings.append(Finding("warning", name, message, code="only-in-other"))
    prefix, other_prefix = pairing.prefixes
    if prefix or other_prefix:
        message = f"compared {prefix}NAME with the other's {other_prefix}NAME"
        findings.append(Finding("note", "", message, code="prefixes"))
    return findings
