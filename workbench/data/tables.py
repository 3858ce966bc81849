"""Finds a table's header and names the cells below it, whether the table is a CSV file or a spreadsheet."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from workbench.data.columns import count_known_names, normalized
from workbench.data.report import ReadingReport
from workbench.data.rows import MAX_ROW_CHARACTERS, BadRow, Row, too_large
from workbench.errors import WorkbenchError
from workbench.findings import Place

HEADER_WITHIN_ROWS = 20

Record = tuple[int, list[str]]
"""The line that a row starts on, and its cells. It is never blank."""


class Score(NamedTuple):
    """How much a row looks like the header. Each field outranks those after it."""

    known_names: int = 0
    rows_alike: int = 0
    """How many of the first rows have as many cells."""
    width: int = 0
    """How many of its cells are filled in."""


@dataclass(frozen=True)
class Header:
    """The row that names a table's columns."""

    line: int
    cells: list[str]
    rows_above: int
    """How many rows that are not blank, such as titles, come before it."""
    score: Score


def best_header(top_rows: list[Record], columns: dict[Any, Any]) -> Header:
    """Choose the header among a table's first rows. A tie goes to the earlier row."""
    best = Header(0, [], 0, Score())
    widths = [sum(1 for cell in cells if cell.strip()) for _, cells in top_rows]
    for index, (line, cells) in enumerate(top_rows):
        width = widths[index]
        # A title has one cell, or at any rate fewer than the header.
        only_titles_above = max(widths[:index], default=0) < max(width, 2)
        known_names = count_known_names(cells, columns)
        # One known name, such as "text", may be a cell of data, or a title over much wider rows.
        # pandas leaves the name of its index blank.
        is_indexed = not cells[0] and width == len(cells) - 1 and len(cells) == max(widths)
        if known_names == 1 and not (only_titles_above and (width * 2 > max(widths) or is_indexed)):
            known_names = 0
        rows_alike = 0
        if width > 1:  # with the wrong delimiter every row has one cell, which proves nothing
            rows_alike = sum(len(other) == len(cells) for _, other in top_rows)
        score = Score(known_names, rows_alike, width)
        if (known_names or only_titles_above) and score > best.score:
            best = Header(line, cells, index, score)
    return best


def is_numbered(columns: dict[Any, Any]) -> bool:
    """Tell whether `data.columns` gives numbers, which says that the table has no header."""
    return any(isinstance(column, int) for column in columns.values())


def named_rows(
    name: str, header: Header, records: Iterable[Record], columns: dict[Any, Any], report: ReadingReport
) -> Iterator[Row]:
    """Yield the rows below the header, each with its cells by the names of their columns."""
    has_header = not is_numbered(columns)
    if has_header:
        names = [cell.strip() for cell in header.cells]
        _check_header(name, header, columns, report)
    else:
        names = [str(number) for number in range(1, len(header.cells) + 1)]
        report.note(name, "data.columns gives numbers, so the first row is data, not a header")
    keys = [column or f"column {number}" for number, column in enumerate(names, 1)]

    for line, cells in records:
        if has_header and line <= header.line:
            continue
        size = sum(map(len, cells))
        # Spreadsheets pad rows, so unnamed columns may be missing and blank cells may be left over.
        lacks_a_named_cell = any(names[len(cells) :])
        has_an_extra_cell = any(map(str.strip, cells[len(names) :]))
        content: dict[str, str] | BadRow
        if size > MAX_ROW_CHARACTERS:
            content = too_large()
        elif lacks_a_named_cell or has_an_extra_cell:
            content = _wrong_width(len(cells), len(names))
        elif has_header and cells == header.cells and len(cells) > 1:
            content = BadRow("repeats the header", "Delete the line.")
        else:
            content = dict(zip(keys, cells, strict=False))
        yield Row(name, line, content, size, is_of_table=True)


def _wrong_width(cells: int, expected: int) -> BadRow:
    noun = "cells" if cells > 1 else "cell"
    fix = "Put quotes around a cell that holds the separator or a line break."
    return BadRow(f"has {cells} {noun} where the first row has {expected}", fix)


def _check_header(name: str, header: Header, columns: dict[Any, Any], report: ReadingReport) -> None:
    """Report what is above the header, and refuse two columns of one name that would be used."""
    if header.rows_above:
        report.note(name, f"the header is on line {header.line}; what is above it is not read")
    names = [cell.strip() for cell in header.cells]
    normalized_names = [normalized(column) for column in names]
    for column in names:
        if count_known_names([column], columns) and normalized_names.count(normalized(column)) > 1:
            where = Place(file=name, line=header.line)
            raise WorkbenchError(f"two columns are named {column!r}", where=where, fix="Rename one of them.")
