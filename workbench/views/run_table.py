"""Lay out `wb runs list`: a row for each run, with its best score, its size and its own settings.

The rows are padded here, since a table of Rich's has no cell that spans columns, and takes seconds for
hundreds of rows.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len
from rich.text import Text

from workbench.runs.differences import setting_differences
from workbench.runs.reader import RunReader
from workbench.runs.sizes import DiskUsage, joint_size
from workbench.views.palette import TERMINAL
from workbench.views.runs import lead_headings, model_of, started, steps_of
from workbench.views.text import counted, inline, number, size_text

GAP = "  "
MAX_NAME_WIDTH = 24
"""A longer name gets a line of its own where the console is too narrow for it."""
MAX_VALUE_LENGTH = 48
MAX_SETTINGS_LINES = 3


@dataclass
class _Column:
    heading: str
    cells: list[Text]
    is_numeric: bool = True
    width: int = 0

    def __post_init__(self) -> None:
        self.width = max(cell_len(text) for text in [self.heading, *(cell.plain for cell in self.cells)])

    def padded(self, cell: Text) -> Text:
        padding = Text(" " * (self.width - cell.cell_len))
        return padding + cell if self.is_numeric else cell + padding


def _column(heading: str, values: Iterable[str], is_numeric: bool = True) -> _Column:
    return _Column(inline(heading).plain, [inline(value) for value in values], is_numeric)


def _width(columns: Sequence[_Column]) -> int:
    return sum(column.width for column in columns) + len(GAP) * (len(columns) - 1)


def _best_column(readers: Sequence[RunReader]) -> _Column:
    """Give each run's best score and its step. The metric is in the heading if all runs have the same."""
    bests = [(reader.best_key, reader.best) for reader in readers]
    keys = {key for key, best in bests if best}
    cells = []
    for key, best in bests:
        label = key.removeprefix("eval_") + " " if len(keys) > 1 else ""
        cells.append(f"{label}{number(best[key])} @{best['step']}" if best else "-")
    heading = f"best {keys.pop().removeprefix('eval_')}" if len(keys) == 1 else "best"
    return _column(heading, cells)


def _value_text(value: Any) -> str:
    if isinstance(value, float):
        return min(repr(value), number(value, 12), key=len)
    if isinstance(value, list):
        return f"[{','.join(map(_value_text, value))}]"
    if isinstance(value, dict):
        return ",".join(f"{key}:{_value_text(item)}" for key, item in value.items() if item is not None)
    return value if isinstance(value, str) else json.dumps(value)


def _assignments(settings: dict[str, Any]) -> list[str]:
    """Write settings as `KEY=VALUE`. A long value loses its middle, since paths differ at their ends."""
    texts = []
    for key, value in settings.items():
        text = inline(_value_text(value)).plain
        if len(text) > MAX_VALUE_LENGTH:
            start = MAX_VALUE_LENGTH // 3
            text = f"{text[:start]}…{text[start + 1 - MAX_VALUE_LENGTH :]}"
        texts.append(f"{inline(key).plain}={text}")
    return texts


def _wrapped(assignments: Sequence[str], width: int) -> Iterator[Text]:
    """Fill a few indented lines with whole assignments, and count those that find no room."""
    lines: list[list[str]] = []
    for assignment in assignments:
        if lines and cell_len(GAP + " ".join([*lines[-1], assignment])) <= width:
            lines[-1].append(assignment)
        else:
            lines.append([assignment])
    if len(lines) > MAX_SETTINGS_LINES + 1:
        left_out = sum(map(len, lines[MAX_SETTINGS_LINES:]))
        lines[MAX_SETTINGS_LINES:] = [[f"and {left_out} more, which --json has"]]
    return (Text(GAP + " ".join(line), "dim") for line in lines)


def _columns(
    readers: Sequence[RunReader], sizes: Sequence[int], settings: _Column, width: int
) -> list[_Column]:
    """Return the columns that fit into `width`, in their order."""
    name = _Column("name", [inline(reader.run.name, "bold") for reader in readers], is_numeric=False)
    statuses = [inline(reader.status, f"bold {TERMINAL.of_status(reader.status)}") for reader in readers]
    status = _Column("status", statuses, is_numeric=False)
    step = _column("step", map(steps_of, readers))
    lead_heading, eval_heading = lead_headings(readers)
    lead = _column(lead_heading, (number(reader.last(reader.lead_metric)) for reader in readers))
    evaluated = _column(
        eval_heading, (number(reader.last(f"eval_{reader.lead_metric}")) for reader in readers)
    )
    best = _best_column(readers)
    size = _column("size", map(size_text, sizes))
    dtype = _column("dtype", (reader.job.plan.get("dtype") or "-" for reader in readers))
    when = _column("started", map(started, readers))
    model = _column("model", map(model_of, readers), is_numeric=False)

    shown = [name, status, step, best, size]
    if name.width > MAX_NAME_WIDTH and _width([*shown, lead, evaluated]) > width:
        name.width = max(
            len(name.heading), *(cell.cell_len for cell in name.cells if cell.cell_len <= MAX_NAME_WIDTH), 0
        )
    optional = [lead, evaluated, when, dtype, model]
    if any(settings.cells):
        optional.insert(2, settings)
    for column in optional:
        if _width([*shown, column]) <= width:
            shown.append(column)
    order = [name, status, step, lead, evaluated, best, size, dtype, when, model, settings]
    return [column for column in order if any(column is other for other in shown)]


def _row(columns: Sequence[_Column], cells: Sequence[Text]) -> Text:
    row = Text(GAP).join(column.padded(cell) for column, cell in zip(columns, cells, strict=True))
    row.rstrip()
    return row


def listing(readers: Sequence[RunReader], width: int) -> Text:
    """Make the table of `wb runs list`, for a console of this width."""
    usages = [DiskUsage.of([reader.run.path.resolve()]) for reader in readers]
    sizes = [usage.size for usage in usages]
    differences = setting_differences([reader.job for reader in readers])
    assignments = [_assignments(own) for own in differences.own]
    settings = _Column("settings", [Text(" ".join(own), "dim") for own in assignments], is_numeric=False)
    columns = _columns(readers, sizes, settings, width)

    lines = [_row(columns, [Text(column.heading, "dim") for column in columns])]
    for index, own in enumerate(assignments):
        name, *cells = (column.cells[index] for column in columns)
        if name.cell_len > columns[0].width:
            lines.append(name)
            name = Text()
        lines.append(_row(columns, [name, *cells]))
        if columns[-1] is not settings:
            lines += _wrapped(own, width)

    total = joint_size(usages)
    footer = f"{counted(len(readers), 'run')}, {size_text(total)} on disk"
    if total < sum(sizes):
        footer += ", with what forks share counted once"
    lines += [Text(), Text(footer, "dim")]
    if differences.usual:
        lines.append(Text("Unless shown above:", "dim"))
        lines += _wrapped(_assignments(differences.usual), width)
    return Text("\n").join(lines)
