"""A row of the table: one tensor or several together. Filtering, grouping and sorting them."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from workbench.tensors.checkpoint import Tensor, natural
from workbench.tensors.measure import Measures

# `layers.3` and `expert_3` repeat; `ln_1` and `ln_2` are different modules.
_INDEX = re.compile(r"((?:^|[./]|(?:layer|block|expert)s?_))[0-9]+(?![^./])")


@dataclass(frozen=True, slots=True, eq=False)
class TensorRow:
    name: str
    shape: tuple[int, ...] | None
    """None if its tensors differ in shape."""
    dtype: str
    measures: Measures
    tensor: Tensor | None = None
    tied_to: str | None = None
    parts: Sequence["TensorRow"] = ()
    """The rows of the tensors that it combines, if it is not one tensor's."""

    @property
    def members(self) -> int:
        return len(self.parts) or 1


FIELDS: dict[str, Callable[[TensorRow], Any]] = {
    "name": lambda row: row.name,
    "shape": lambda row: row.shape,
    "dtype": lambda row: row.dtype,
    "count": lambda row: row.measures.stats.count,
    "mean": lambda row: row.measures.stats.mean,
    "std": lambda row: row.measures.stats.std,
    "min": lambda row: row.measures.stats.min,
    "max": lambda row: row.measures.stats.max,
    "zeros": lambda row: row.measures.stats.zeros,
    "nan": lambda row: row.measures.stats.nan,
    "inf": lambda row: row.measures.stats.inf,
    "nonfinite": lambda row: row.measures.stats.nan + row.measures.stats.inf,
    "overflow": lambda row: row.measures.overflow,
    "underflow": lambda row: row.measures.underflow,
    "relative_change": lambda row: row.measures.change and row.measures.change.relative,
    "changed": lambda row: row.measures.change and row.measures.change.changed,
    "tensors": lambda row: row.members,
    "tied_to": lambda row: row.tied_to,
}


def matcher(patterns: Sequence[str]) -> Callable[[str], object]:
    """Whether a name holds any of the patterns, in which `*`, `?` and `[0-3]` are wildcards."""
    either = "|".join(fnmatch.translate(f"*{pattern}*") for pattern in patterns)
    wildcards = re.compile(either, re.IGNORECASE)
    return lambda name: wildcards.match(name) or any(pattern in name for pattern in patterns)


def distinct(rows: Iterable[TensorRow]) -> list[TensorRow]:
    """One row for each set of tied ones."""
    return list({row.tied_to or row.name: row for row in rows}.values())


def combine(name: str, rows: Sequence[TensorRow]) -> TensorRow:
    rows = distinct(part for row in rows for part in row.parts or (row,))
    shapes, dtypes = {row.shape for row in rows}, {row.dtype for row in rows}
    return TensorRow(
        name,
        shapes.pop() if len(shapes) == 1 else None,
        dtypes.pop() if len(dtypes) == 1 else "mixed",
        reduce(Measures.merge, (row.measures for row in rows), Measures()),
        parts=rows,
    )


def group_name(name: str) -> str:
    return _INDEX.sub(lambda match: f"{match[1]}*", name)


def grouped(rows: Iterable[TensorRow]) -> list[TensorRow]:
    """Repeated layers and experts as one row each, named as in `layers.*.mlp.weight`."""
    groups: dict[str, list[TensorRow]] = {}
    for row in rows:
        groups.setdefault(group_name(row.name), []).append(row)
    return [combine(name, members) if members[1:] else members[0] for name, members in groups.items()]


def ordered(rows: Iterable[TensorRow], field: str, descending: bool = False) -> list[TensorRow]:
    """Rows that have no value for the field come last, either way."""
    value = (lambda row: natural(row.name)) if field == "name" else FIELDS[field]
    keyed = [(value(row), row) for row in rows]
    known = [item for item in keyed if item[0] is not None and item[0] == item[0]]
    unknown = [row for key, row in keyed if key is None or key != key]
    return [row for _, row in sorted(known, key=lambda item: item[0], reverse=descending)] + unknown
