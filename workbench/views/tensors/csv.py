"""The table as CSV."""

import csv
import math
from collections.abc import Sequence
from typing import Any, TextIO

from workbench.tensors.rows import FIELDS, TensorRow
from workbench.views.tensors.names import one_line


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        text = one_line(value)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text  # or it is a formula
    if isinstance(value, tuple):
        return list(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_csv(stream: TextIO, fields: Sequence[str], rows: Sequence[TensorRow]) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(fields)
    writer.writerows([_cell(FIELDS[field](row)) for field in fields] for row in rows)
