"""Everything that `wb inspect` learns about a checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from workbench.errors import WorkbenchError, nearest
from workbench.findings import Finding, without_code
from workbench.tensors import verdict
from workbench.tensors.cast import Cast
from workbench.tensors.checkpoint import Checkpoint, Tensor, natural
from workbench.tensors.diff import pair
from workbench.tensors.elements import ELEMENTS
from workbench.tensors.measure import measure
from workbench.tensors.rows import FIELDS, TensorRow, distinct, matcher

_ALWAYS = ("name", "shape", "dtype", "count", "mean", "std", "min", "max", "zeros", "nan", "inf")


@dataclass(frozen=True)
class Survey:
    where: str
    kind: str
    rows: list[TensorRow]
    findings: list[Finding]
    cast: Cast | None = None
    other: str | None = None

    @property
    def has_faults(self) -> bool:
        return any(finding.level == "error" for finding in self.findings)

    def total(self) -> dict[str, int]:
        rows = distinct(self.rows)
        return {
            "tensors": len(rows),
            "parameters": sum(row.measures.stats.count for row in rows),
            "bytes": sum(row.measures.stats.count * ELEMENTS[row.dtype].stored.itemsize for row in rows),
        }

    def fields(self, rows: Sequence[TensorRow]) -> list[str]:
        return [
            *_ALWAYS,
            *(("overflow", "underflow") if self.cast else ()),
            *(("relative_change", "changed") if self.other else ()),
            *(("tensors",) if any(row.tensor is None for row in rows) else ()),
            *(("tied_to",) if any(row.tied_to for row in rows) else ()),
        ]

    def document(self, rows: Sequence[TensorRow]) -> dict[str, Any]:
        fields = [(field, FIELDS[field]) for field in self.fields(rows)]
        return {
            "tensors": [{field: value(row) for field, value in fields} for row in rows],
            "total": self.total(),
            "findings": [asdict(finding, dict_factory=without_code) for finding in self.findings],
        }


def _selected(checkpoint: Checkpoint, patterns: Sequence[str]) -> dict[str, Tensor]:
    matches = matcher(patterns)
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if matches(name)}
    if checkpoint.tensors and not tensors:
        word = nearest(
            patterns[0], {part for name in list(checkpoint.tensors)[:2000] for part in name.split(".")}
        )
        fix = f"Did you mean {word}?" if word else "Give a part of a name; * and ? are wildcards."
        raise WorkbenchError(f"no tensor matches {' or '.join(patterns)}", where=checkpoint.where, fix=fix)
    return tensors


def survey(
    checkpoint: Checkpoint,
    *,
    patterns: Sequence[str] = (),
    cast: Cast | None = None,
    other: Checkpoint | None = None,
    histograms: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Survey:
    tensors = _selected(checkpoint, patterns)
    pairing = pair(checkpoint, other) if other else None
    partners = pairing.partners if pairing else {}

    owners: dict[object, str] = {}
    jobs: dict[object, int] = {}
    pairs: list[tuple[Tensor, Tensor | None]] = []
    plan = []
    for name, tensor in tensors.items():
        partner = partners.get(name)
        partner = partner if partner and partner.shape == tensor.shape else None
        identity = tensor.identity()
        job = jobs.setdefault((identity, tensor.source, partner.source) if partner else identity, len(pairs))
        if job == len(pairs):
            pairs.append((tensor, partner))
        plan.append((name, tensor, owners.setdefault(identity, name), job))
    del owners, jobs

    done, total = 0, sum(tensor.count * tensor.element.stored.itemsize for tensor, _ in pairs)

    def advance(size: int) -> None:
        nonlocal done
        done += size
        progress(done, total)

    measured = list(measure(pairs, cast, histograms, advance))
    rows = [
        TensorRow(
            name, tensor.shape, tensor.element.name, measured[job], tensor, None if owner == name else owner
        )
        for name, tensor, owner, job in sorted(plan, key=lambda entry: natural(entry[0]))
    ]
    findings = verdict.judge(checkpoint, rows, cast)
    if other and pairing:
        findings += verdict.judge_change(rows, other, pairing, matcher(patterns))
    return Survey(checkpoint.where, checkpoint.kind, rows, findings, cast, other.where if other else None)
