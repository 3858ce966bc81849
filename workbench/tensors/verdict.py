"""What is wrong with a checkpoint. An error is a fault; warnings and notes are not."""

from collections.abc import Callable, Iterator, Sequence

from workbench.findings import Finding
from workbench.tensors.cast import Cast
from workbench.tensors.checkpoint import Checkpoint
from workbench.tensors.diff import Pairing
from workbench.tensors.elements import ELEMENTS
from workbench.tensors.rows import TensorRow

# Messages hold no counts, so that the table can fold the tensors that share one into a line.
PLACEHOLDER = "empty: a ZeRO-3 placeholder, saved without gathering the weights"


def missing_shards(checkpoint: Checkpoint) -> list[Finding]:
    return [Finding("error", str(path), "missing shard") for path in checkpoint.missing]


def _all_zero(row: TensorRow, is_moment: bool) -> Iterator[Finding]:
    stats = row.measures.stats
    is_matrix = sum(size > 1 for size in row.shape or ()) > 1 and ELEMENTS[row.dtype].is_float
    if not is_matrix or not stats.count or stats.zeros < stats.count:
        return
    if is_moment or "exp_avg" in row.name or "momentum_buffer" in row.name:
        yield Finding("warning", row.name, "all zeros: no gradient has reached it")
    elif "lora_B" in row.name or "lora_embedding_A" in row.name:
        yield Finding("warning", row.name, "all zeros, as LoRA starts: untrained, it changes nothing")
    else:
        yield Finding("error", row.name, "a weight matrix of all zeros")


def _empty(rows: Sequence[TensorRow]) -> Iterator[Finding]:
    """An empty buffer is harmless. Empty weights mean a bad save, and then so do the others."""
    empty = [row for row in rows if not row.measures.stats.count]
    is_bad_save = len(empty) == len(rows) or any("weight" in row.name or "bias" in row.name for row in empty)
    for row in empty:
        yield Finding("error", row.name, PLACEHOLDER) if is_bad_save else Finding("note", row.name, "empty")


def judge(checkpoint: Checkpoint, rows: Sequence[TensorRow], cast: Cast | None) -> list[Finding]:
    findings = missing_shards(checkpoint)
    if not rows and not findings:
        findings.append(Finding("error", checkpoint.where, "holds no tensors that wb can read"))
    for row in rows:
        if row.measures.stats.nan:
            findings.append(Finding("error", row.name, "holds NaN"))
        if row.measures.stats.inf:
            findings.append(Finding("error", row.name, "holds infinity"))
        if cast and row.measures.overflow:
            findings.append(Finding("error", row.name, f"values would overflow in {cast.element.short}"))
        if cast and row.measures.underflow:
            findings.append(Finding("warning", row.name, f"values would vanish in {cast.element.short}"))
        if row.measures.stats.zeros:
            findings += _all_zero(row, checkpoint.state.startswith("exp_avg"))
    return [*findings, *_empty(rows), *checkpoint.findings]


def judge_change(
    rows: Sequence[TensorRow], other: Checkpoint, pairing: Pairing, matches: Callable[[str], object]
) -> list[Finding]:
    findings = missing_shards(other)
    for row in rows:
        partner, change = pairing.partners.get(row.name), row.measures.change
        if partner is None:
            findings.append(Finding("warning", row.name, "missing from the other checkpoint"))
        elif change is None:
            shapes = f"{list(partner.shape)} to {list(row.shape or ())}"
            findings.append(Finding("warning", row.name, f"reshaped from {shapes}"))
        elif not change.moved:
            rounding = f", but for rounding from {partner.element.short}" if change.changed else ""
            findings.append(Finding("note", row.name, f"did not move{rounding}"))
    for name in filter(matches, pairing.only_in_other):
        findings.append(Finding("warning", name, "missing here, but in the other checkpoint"))
    if any(pairing.prefixes):
        mine, theirs = pairing.prefixes
        findings.append(Finding("note", "", f"compared {mine}NAME with the other's {theirs}NAME"))
    return findings
