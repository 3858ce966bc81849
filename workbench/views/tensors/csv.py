"""Writes the table of tensors as CSV."""

import csv
import math
from collections.abc import Sequence
from typing import Any, TextIO

from workbench.tensors.rows import FIELDS, TensorRow
from workbench.views.tensors.names import one_line


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        text = one_line(value)
        is_formula = text.lstrip().startswith(("=", "+", "-", "@"))  # a spreadsheet would run it
        return f"'{text}" if is_formula else text
    if isinstance(value, tuple):  # a shape is written as in JSON
        return list(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def write_csv(stream: TextIO, fields: Sequence[str], rows: Sequence[TensorRow]) -> None:
    """Write a line of headings and one for each row. A statistic that is not finite is left empty."""
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(fields)
    for row in rows:
        writer.writerow([_cell(FIELDS[field](row)) for field in fields])
