"""Which columns a width has room for, and how wide each is."""

from collections.abc import Sequence
from dataclasses import dataclass

from workbench.tensors.rows import TensorRow
from workbench.tensors.survey import Survey
from workbench.views.tensors.columns import HISTOGRAM, Column, columns

UNLIMITED = 10_000
"""The width to lay out for where there is no terminal."""
WIDE = 110
"""From this width on there is room for histograms."""
_ROOMY_NAME, _FAIR_NAME, _TIGHT_NAME = 40, 34, 24
_LEAST_NEEDED_FIRST = ("count", "dtype", "changed", "mean", "min", "shape", "max", "std")
_STEADY_WIDTHS = {"shape": 9, "count": 5, "mean": 8, "std": 7, "min": 7, "max": 6, "histogram": 11}


def label(row: TensorRow) -> str:
    """What follows the name."""
    return " (tied)" if row.tied_to else f" ×{row.members}" if row.parts else ""


@dataclass
class TableLayout:
    cells: dict[Column, list[str]]
    widths: dict[Column, int]
    gap: int = 2

    @property
    def width(self) -> int:
        """Of all but the name."""
        return sum(width + self.gap for width in self.widths.values())


def fit(
    survey: Survey,
    rows: Sequence[TensorRow],
    width: int,
    longest_name: int,
    keep: str,
    *,
    is_steady: bool = False,
) -> TableLayout:
    """The column `keep` is never dropped. A steady layout changes little as `rows` scroll by."""

    def laid_out(is_tight: bool) -> TableLayout:
        chosen = columns(survey, is_tight=is_tight)
        if width >= WIDE and (is_steady or any(row.measures.histogram for row in rows)):
            chosen.append(HISTOGRAM)
        cells = {column: [column.text(row) for row in rows] for column in chosen}
        least = {field: size + (not is_tight) for field, size in _STEADY_WIDTHS.items() if is_steady}
        widths = {column: max(map(len, [column.heading, *cells[column]])) for column in chosen}
        return TableLayout(
            cells, {column: max(size, least.get(column.field, 0)) for column, size in widths.items()}
        )

    def is_short_of(name_width: int) -> bool:
        return layout.width + (name_width if is_steady else min(longest_name, name_width)) > width

    def drop(fields: Sequence[str], name_width: int) -> None:
        for field in fields:
            if field != keep and is_short_of(name_width):
                layout.widths = {
                    column: size for column, size in layout.widths.items() if column.field != field
                }

    layout = laid_out(is_tight=width < WIDE)
    if width >= WIDE and is_short_of(_ROOMY_NAME):
        layout = laid_out(is_tight=True)
    drop(("zeros", "histogram"), _FAIR_NAME)
    if is_short_of(_FAIR_NAME):
        layout.gap = 1
    # With nothing to count, the verdict says as much as the column would.
    is_finite = all(row.measures.stats.finite == row.measures.stats.count for row in rows)
    drop(("nonfinite",) * is_finite + _LEAST_NEEDED_FIRST, _TIGHT_NAME)
    return layout
