"""Decides which columns of the table of tensors a terminal has room for, and how wide each is."""

from collections.abc import Sequence
from dataclasses import dataclass

from workbench.tensors.rows import TensorRow
from workbench.tensors.survey import Survey
from workbench.views.tensors.columns import HISTOGRAM, TensorColumn, columns

UNLIMITED = 10_000
"""The width to lay out for where there is no terminal."""
WIDE = 110
"""From this width on there is room for histograms."""

# The table gives way, in three steps, until the names have this many characters. For _ROOMY_NAME it shortens
# its headings and numbers. For _FAIR_NAME it drops the zeros and the histogram, and narrows its gaps. For
# _TIGHT_NAME it drops other columns.
_ROOMY_NAME = 40
_FAIR_NAME = 34
_TIGHT_NAME = 24
_LEAST_NEEDED_FIRST = ("count", "dtype", "changed", "mean", "min", "shape", "max", "std")
# The least width of each column of a tight table under `fit(is_steady=True)`. Usual values fit in it, so the
# columns do not jump as the view scrolls.
_STEADY_WIDTHS = {"shape": 9, "count": 5, "mean": 8, "std": 7, "min": 7, "max": 6, "histogram": 11}


def name_suffix(row: TensorRow) -> str:
    """Return what follows a row's name: that it is tied, or how many tensors it combines."""
    if row.tied_to:
        return " (tied)"
    if row.parts:
        return f" ×{row.tensor_count}"
    return ""


@dataclass
class TableLayout:
    """The columns that follow the name, laid out for some rows."""

    cells: dict[TensorColumn, list[str]]
    """Each column's text for each row."""
    widths: dict[TensorColumn, int]
    """The columns that are shown, in order, with their widths."""
    gap: int = 2
    """The number of spaces before each column."""

    @property
    def width(self) -> int:
        """The width of all the columns with their gaps. The name gets what is left."""
        return sum(width + self.gap for width in self.widths.values())


def _lay_out(shown: list[TensorColumn], rows: Sequence[TensorRow], min_widths: dict[str, int]) -> TableLayout:
    cells = {column: [column.text(row) for row in rows] for column in shown}
    widths = {}
    for column, texts in cells.items():
        widths[column] = max(len(column.heading), min_widths.get(column.field, 0), *map(len, texts))
    return TableLayout(cells, widths)


def fit(
    survey: Survey,
    rows: Sequence[TensorRow],
    width: int,
    longest_name: int,
    keep: str,
    *,
    is_steady: bool = False,
) -> TableLayout:
    """Lay out `rows` in `width` characters, tightening and then dropping columns to leave room for the names.

    The column of the field `keep` is never dropped. A steady layout is for a view that scrolls: it depends
    as little as it can on which rows are in view.
    """

    def lay_out(is_tight: bool) -> TableLayout:
        shown = columns(survey, is_tight=is_tight)
        if width >= WIDE and (is_steady or any(row.measures.histogram for row in rows)):
            shown.append(HISTOGRAM)
        min_widths = {}
        if is_steady:
            extra_digit = 0 if is_tight else 1
            min_widths = {field: size + extra_digit for field, size in _STEADY_WIDTHS.items()}
        return _lay_out(shown, rows, min_widths)

    def leaves_less_than(name_width: int) -> bool:
        if not is_steady:
            name_width = min(name_width, longest_name)
        return layout.width + name_width > width

    def drop_until_room(fields: Sequence[str], name_width: int) -> None:
        for field in fields:
            if field != keep and leaves_less_than(name_width):
                layout.widths = {
                    column: size for column, size in layout.widths.items() if column.field != field
                }

    layout = lay_out(is_tight=width < WIDE)
    if width >= WIDE and leaves_less_than(_ROOMY_NAME):
        layout = lay_out(is_tight=True)
    drop_until_room(("zeros", "histogram"), _FAIR_NAME)
    if leaves_less_than(_FAIR_NAME):
        layout.gap = 1
    if all(row.measures.stats.finite == row.measures.stats.count for row in rows):
        drop_until_room(("nonfinite",), _TIGHT_NAME)  # the column would hold only zeros
    drop_until_room(_LEAST_NEEDED_FIRST, _TIGHT_NAME)
    return layout
