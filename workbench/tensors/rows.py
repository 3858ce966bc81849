"""The rows of the table, each for one tensor or for several, and how to filter, group and sort them."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from workbench.tensors.checkpoint import Tensor, natural_key
from workbench.tensors.measure import Measures

# The number of a repeated module, as in `layers.3` and `expert_3`. `ln_1` and `ln_2` are different modules.
_INDEX = re.compile(r"((?:^|[./]|(?:layer|block|expert)s?_))[0-9]+(?![^./])")


@dataclass(frozen=True, slots=True, eq=False)
class TensorRow:
    """What was measured of one tensor, or of several that are combined."""

    name: str
    shape: tuple[int, ...] | None
    """None if its tensors differ in shape."""
    dtype: str
    """A key of `ELEMENTS`, or `mixed` if its tensors differ in dtype."""
    measures: Measures
    tensor: Tensor | None = None
    """None in a combined row."""
    tied_to: str | None = None
    """The first name of the tensor, if the checkpoint holds it under several and this is a later one."""
    parts: Sequence["TensorRow"] = ()
    """In a combined row, the rows of its tensors."""

    @property
    def tensor_count(self) -> int:
        """The number of tensors that the row stands for."""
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
    "relative_change": lambda row: row.measures.change.relative if row.measures.change else None,
    "changed": lambda row: row.measures.change.changed if row.measures.change else None,
    "tensors": lambda row: row.tensor_count,
    "tied_to": lambda row: row.tied_to,
}
"""How to get each field of a row, by the name that JSON, CSV and --sort use."""


def matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """Make a test of whether a name contains any of the patterns. With no patterns, every name passes.

    Letter case is ignored, and `*`, `?` and `[0-3]` are wildcards. A pattern also matches as plain text, so
    that `x[0]` finds the tensor of that name.
    """
    alternatives = "|".join(fnmatch.translate(f"*{pattern}*") for pattern in patterns)
    wildcards = re.compile(alternatives, re.IGNORECASE)
    return lambda name: bool(wildcards.match(name)) or any(pattern in name for pattern in patterns)


def distinct(rows: Iterable[TensorRow]) -> list[TensorRow]:
    """Keep one row of each set of tied tensors, so that sums count their elements once."""
    return list({row.tied_to or row.name: row for row in rows}.values())


def combine(name: str, rows: Sequence[TensorRow]) -> TensorRow:
    """Make one row with the joint statistics of `rows`, which may be combined rows themselves."""
    parts = distinct(part for row in rows for part in row.parts or (row,))
    shapes = {part.shape for part in parts}
    dtypes = {part.dtype for part in parts}
    return TensorRow(
        name,
        shape=shapes.pop() if len(shapes) == 1 else None,
        dtype=dtypes.pop() if len(dtypes) == 1 else "mixed",
        measures=reduce(Measures.merge, (part.measures for part in parts), Measures()),
        parts=parts,
    )


def group_name(name: str) -> str:
    """Replace the numbers of layers and experts with `*`: `layers.3.mlp` becomes `layers.*.mlp`."""
    return _INDEX.sub(lambda match: f"{match[1]}*", name)


def grouped(rows: Iterable[TensorRow]) -> list[TensorRow]:
    """Combine the rows that have the same `group_name`. A row that is alone in its group stays as it is."""
    groups: dict[str, list[TensorRow]] = {}
    for row in rows:
        groups.setdefault(group_name(row.name), []).append(row)
    return [combine(name, members) if len(members) > 1 else members[0] for name, members in groups.items()]


def ordered(rows: Iterable[TensorRow], field: str, descending: bool = False) -> list[TensorRow]:
    """Sort rows by a field. Those in which it is None or NaN come last, in either direction."""
    if field == "name":
        return sorted(rows, key=lambda row: natural_key(row.name), reverse=descending)
    value_of = FIELDS[field]
    known = []
    unknown = []
    for row in rows:
        value = value_of(row)
        if value is None or value != value:  # only NaN differs from itself
            unknown.append(row)
        else:
            known.append(row)
    return sorted(known, key=value_of, reverse=descending) + unknown
