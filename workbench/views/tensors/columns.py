"""The columns of the table of tensors, and how each turns a row's field into text."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from rich.style import Style

from workbench.tensors.elements import ELEMENTS
from workbench.tensors.rows import FIELDS, TensorRow
from workbench.tensors.survey import Survey
from workbench.views.text import compact, number

BARS = " ▁▂▃▄▅▆▇█"
"""Bars by their height in eighths of a line."""
_MAX_SHAPE_WIDTH = 24


@dataclass(frozen=True, eq=False)
class TensorColumn:
    """A column of the table of tensors."""

    field: str
    """The key of `FIELDS` that it shows and sorts by, or `histogram`."""
    heading: str
    text: Callable[[TensorRow], str]
    style: str = ""
    """The Rich style of its cells. In a column with a style, a cell of `0` or `-` is dimmed instead. So a
    column that wants only that dimming gives Rich's empty style, `none`."""
    is_left_aligned: bool = False

    def pad(self, text: str, width: int) -> str:
        """Align a cell's text, or the heading, in `width` characters."""
        return text.ljust(width) if self.is_left_aligned else text.rjust(width)

    def style_of(self, text: str) -> Style | None:
        """Return the style of the cell that holds `text`."""
        if not self.style:
            return None
        return Style.parse("dim" if text in ("0", "-") else self.style)


def statistic_text(value: float | None, digits: int) -> str:
    """Write a statistic briefly, to at least `digits` significant digits. None and NaN become `-`."""
    if value is None or math.isnan(value):
        return "-"
    if isinstance(value, int) and abs(value) < 10**7:
        return str(value)
    if 0 < abs(value) < 0.001:  # 1.23e-4 is shorter than 0.000123
        return f"{value:.{digits - 1}e}".replace("e-0", "e-")
    if 100 <= abs(value) < 100_000:  # 65504 says more than 6.55e4, and is shorter
        digits = max(digits, len(f"{abs(value):.0f}"))
    text = f"{value + 0.0:.{digits}g}"  # adding zero turns -0 into 0
    return number(value, digits) if "e" in text else text


def shape_text(row: TensorRow) -> str:
    """Write a row's shape, as in `768×3072`."""
    if row.shape is None:
        return "mixed"
    text = "×".join(map(str, row.shape)) or "scalar"
    if len(text) > _MAX_SHAPE_WIDTH:
        return text[: _MAX_SHAPE_WIDTH - 1] + "…"
    return text


def _count_text(count: int | None) -> str:
    if count is None:
        return "-"
    return str(count) if count < 10_000 else compact(count)


def columns(survey: Survey, *, is_tight: bool) -> list[TensorColumn]:
    """List the columns for what `survey` has measured, without the name and the histogram.

    A tight table has shorter headings and dtypes, and one digit less.
    """
    digits = 3 if is_tight else 4

    def heading(field: str, short: str) -> str:
        return short if is_tight and short else field  # --sort takes either; see commands/inspect.py

    def statistic(field: str, short: str = "") -> TensorColumn:
        value_of = FIELDS[field]
        return TensorColumn(field, heading(field, short), lambda row: statistic_text(value_of(row), digits))

    def count(field: str, short: str = "", style: str = "") -> TensorColumn:
        value_of = FIELDS[field]
        return TensorColumn(field, heading(field, short), lambda row: _count_text(value_of(row)), style)

    def dtype_text(row: TensorRow) -> str:
        return ELEMENTS[row.dtype].short if is_tight and row.dtype in ELEMENTS else row.dtype

    shown = [
        TensorColumn("shape", "shape", shape_text, "cyan"),
        TensorColumn("dtype", "dtype", dtype_text, "dim", is_left_aligned=True),
        count("count"),
        statistic("mean"),
        statistic("std"),
        statistic("min"),
        statistic("max"),
        count("zeros", style="none"),
        count("nonfinite", "nan/inf", style="bold red"),
    ]
    if survey.cast_to:
        shown += [count("overflow", "over", style="bold red"), count("underflow", "under", style="yellow")]
    if survey.diff_against:
        # `relative_change` is how far a tensor has moved, and `changed` is how many of its elements differ.
        shown += [statistic("relative_change", "change"), count("changed", style="none")]
    return shown


def _sketch_text(row: TensorRow) -> str:
    return "".join([BARS[height] for height in row.measures.histogram])


HISTOGRAM = TensorColumn("histogram", "min…max", _sketch_text, "blue", is_left_aligned=True)
