"""Measures a checkpoint's tensors and checks them. The result, a `Survey`, is what `wb inspect` shows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from workbench.errors import WorkbenchError, nearest
from workbench.findings import Finding, without_code
from workbench.tensors import verdict
from workbench.tensors.cast import Cast
from workbench.tensors.checkpoint import Checkpoint, Tensor, natural_key
from workbench.tensors.diff import pair
from workbench.tensors.elements import ELEMENTS
from workbench.tensors.measure import measure
from workbench.tensors.rows import FIELDS, TensorRow, distinct, matcher

_BASIC_FIELDS = ("name", "shape", "dtype", "count", "mean", "std", "min", "max", "zeros", "nan", "inf")


@dataclass(frozen=True)
class Survey:
    """The measurements of a checkpoint's tensors, and what is wrong with them."""

    where: str
    """The checkpoint's path or name."""
    kind: str
    """The checkpoint's format, in words for people."""
    rows: list[TensorRow]
    """One row for each selected tensor, in the order of their names."""
    findings: list[Finding]
    cast_to: Cast | None = None
    """The dtype of --cast, for which the values that would overflow or become zero were counted."""
    diff_against: str | None = None
    """The path or name of the checkpoint of --diff, with which the tensors were compared."""

    @property
    def has_errors(self) -> bool:
        """Whether any finding is an error, which makes `wb inspect --check` fail."""
        return any(finding.level == "error" for finding in self.findings)

    def total(self) -> dict[str, int]:
        """Count the tensors, their parameters and their bytes. A tied tensor counts once."""
        rows = distinct(self.rows)
        return {
            "tensors": len(rows),
            "parameters": sum(row.measures.stats.count for row in rows),
            "bytes": sum(row.measures.stats.count * ELEMENTS[row.dtype].stored.itemsize for row in rows),
        }

    def fields(self, rows: Sequence[TensorRow]) -> list[str]:
        """List the fields that JSON and CSV give for `rows`, which are this survey's, or groups of them."""
        fields = list(_BASIC_FIELDS)
        if self.cast_to:
            fields += ["overflow", "underflow"]
        if self.diff_against:
            fields += ["relative_change", "changed"]
        if any(row.tensor is None for row in rows):
            fields.append("tensors")
        if any(row.tied_to for row in rows):
            fields.append("tied_to")
        return fields

    def document(self, rows: Sequence[TensorRow]) -> dict[str, Any]:
        """Build what `wb inspect --json` prints for `rows`."""
        fields = self.fields(rows)
        return {
            "tensors": [{field: FIELDS[field](row) for field in fields} for row in rows],
            "total": self.total(),
            # `asdict` would copy every value, which is slow when each of 100,000 tensors has a finding.
            "findings": [without_code(list(vars(finding).items())) for finding in self.findings],
        }


def _select(checkpoint: Checkpoint, patterns: Sequence[str]) -> dict[str, Tensor]:
    """Return the tensors whose names match any of the patterns, and refuse patterns that match none."""
    matches = matcher(patterns)
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if matches(name)}
    if checkpoint.tensors and not tensors:
        words = {word for name in islice(checkpoint.tensors, 2000) for word in name.split(".")}
        match = nearest(patterns[0], words)
        fix = f"Did you mean {match}?" if match else "Give a part of a name; * and ? are wildcards."
        raise WorkbenchError(f"no tensor matches {' or '.join(patterns)}", where=checkpoint.where, fix=fix)
    return tensors


def _plan_reads(
    tensors: dict[str, Tensor], partners: dict[str, Tensor]
) -> tuple[list[tuple[Tensor, Tensor | None]], dict[str, int], dict[str, str]]:
    """Decide what to read, so that a tied tensor is read only once.

    `partners` has, by name, the tensors of the other checkpoint to compare with. Return three things: the
    pairs of a tensor and its partner to measure; each name's index in those pairs; and, for each later name
    of a tied tensor, its first name.
    """
    pairs: list[tuple[Tensor, Tensor | None]] = []
    index_of_name = {}
    tied_to = {}
    index_of_key: dict[object, int] = {}
    first_names: dict[object, str] = {}
    for name, tensor in tensors.items():
        identity = tensor.identity()
        first_name = first_names.setdefault(identity, name)
        if first_name != name:
            tied_to[name] = first_name

        partner = partners.get(name)
        if partner and partner.shape != tensor.shape:
            partner = None
        # Tied tensors have the same statistics. Their differences from a partner are the same only if they
        # have the same partner and list their elements in the same order, which a transpose does not.
        key = (identity, tensor.source, partner.source) if partner else identity
        index = index_of_key.setdefault(key, len(pairs))
        if index == len(pairs):
            pairs.append((tensor, partner))
        index_of_name[name] = index
    return pairs, index_of_name, tied_to


def survey(
    checkpoint: Checkpoint,
    *,
    patterns: Sequence[str] = (),
    cast: Cast | None = None,
    other: Checkpoint | None = None,
    histograms: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Survey:
    """Read, measure and check the tensors whose names match any of `patterns`, or all if there are none.

    With `cast`, count the values that would overflow or become zero in that dtype. With `other`, compare with
    that checkpoint. With `histograms`, make a small histogram of each tensor from a sample of its values.
    `progress` is called with the bytes read so far and the bytes in all.
    """
    tensors = _select(checkpoint, patterns)
    pairing = pair(checkpoint, other) if other else None
    pairs, index_of_name, tied_to = _plan_reads(tensors, pairing.partners if pairing else {})

    total_bytes = sum(tensor.count * tensor.element.stored.itemsize for tensor, _ in pairs)
    done_bytes = 0

    def advance(size: int) -> None:
        nonlocal done_bytes
        done_bytes += size
        progress(done_bytes, total_bytes)

    measured = list(measure(pairs, cast, histograms, advance))
    rows = []
    for name in sorted(tensors, key=natural_key):
        tensor = tensors[name]
        measures = measured[index_of_name[name]]
        rows.append(TensorRow(name, tensor.shape, tensor.element.name, measures, tensor, tied_to.get(name)))

    findings = verdict.check_tensors(checkpoint, rows, cast)
    if other and pairing:
        findings += verdict.check_changes(rows, other, pairing, matcher(patterns))
    return Survey(checkpoint.where, checkpoint.kind, rows, findings, cast, other.where if other else None)
