"""How each field of a row reads in a table."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from rich.style import Style

from workbench.tensors.elements import ELEMENTS
from workbench.tensors.rows import FIELDS, TensorRow
from workbench.tensors.survey import Survey
from workbench.views.text import compact, number

BARS = " ▁▂▃▄▅▆▇█"


@dataclass(frozen=True, eq=False)
class Column:
    field: str
    heading: str
    text: Callable[[TensorRow], str]
    style: str = ""
    """Of the cells that are not a plain 0."""
    is_left: bool = False

    def pad(self, text: str, width: int) -> str:
        return text.ljust(width) if self.is_left else text.rjust(width)

    def style_of(self, text: str) -> Style | None:
        return Style.parse("dim" if text in ("0", "-") else self.style) if self.style else None


def figure(value: float | None, digits: int) -> str:
    if value is None or math.isnan(value):
        return "-"
    if isinstance(value, int) and abs(value) < 10**7:
        return str(value)
    if 0 < abs(value) < 0.001:  # shorter than its zeros
        return f"{value:.{digits - 1}e}".replace("e-0", "e-")
    if 100 <= abs(value) < 100_000:  # 65504 says more than 6.55e4
        digits = max(digits, len(f"{abs(value):.0f}"))
    text = f"{value + 0.0:.{digits}g}"  # adding zero turns -0 into 0
    return number(value, digits) if "e" in text else text


def shape_text(row: TensorRow) -> str:
    if row.shape is None:
        return "mixed"
    text = "×".join(map(str, row.shape)) or "scalar"
    return text if len(text) <= 24 else f"{text[:23]}…"


def columns(survey: Survey, *, is_tight: bool) -> list[Column]:
    """Every column but the name's. A tight table has shorter words and a digit less."""
    digits = 3 if is_tight else 4

    def real(field: str, heading: str = "") -> Column:
        value = FIELDS[field]
        return Column(field, heading or field, lambda row: figure(value(row), digits))

    def tally(field: str, heading: str = "", style: str = "") -> Column:
        value = FIELDS[field]
        return Column(field, heading or field, lambda row: _tally(value(row)), style)

    def dtype(row: TensorRow) -> str:
        return ELEMENTS[row.dtype].short if is_tight and row.dtype in ELEMENTS else row.dtype

    chosen = [
        Column("shape", "shape", shape_text, "cyan"),
        Column("dtype", "dtype", dtype, "dim", is_left=True),
        tally("count"),
        *map(real, ("mean", "std", "min", "max")),
        tally("zeros", style="none"),
        tally("nonfinite", "nan/inf" if is_tight else "nonfinite", "bold red"),
    ]
    if survey.cast:
        chosen.append(tally("overflow", "over" if is_tight else "", "bold red"))
        chosen.append(tally("underflow", "under" if is_tight else "", "yellow"))
    if survey.other:
        chosen += [real("relative_change", "change" if is_tight else ""), tally("changed", style="none")]
    return chosen


def _tally(count: int | None) -> str:
    return "-" if count is None else str(count) if count < 10_000 else compact(count)


HISTOGRAM = Column(
    "histogram",
    "min…max",
    lambda row: "".join([BARS[level] for level in row.measures.histogram]),
    "blue",
    True,
)
