"""Reads CSV and TSV files as spreadsheets and scripts save them. Every cell stays text."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, TextIO

from workbench.data.columns import count_known_names, normalized
from workbench.data.report import ReadingReport
from workbench.data.rows import MAX_ROW_CHARACTERS, BadRow, Row, too_large
from workbench.data.sources import DataFile
from workbench.data.text_file import bounded_lines, open_text
from workbench.errors import WorkbenchError
from workbench.findings import Place

HEADER_WITHIN_ROWS = 20


@dataclass(frozen=True)
class _Header:
    """The row that names a table's columns."""

    delimiter: str
    line: int
    cells: list[str]
    rows_above: int
    """How many rows that are not blank, such as titles, come before it."""


class _UnreadableTable(WorkbenchError):
    """The file cannot be split into rows with the delimiter and quoting that were tried."""


def read_table(file: DataFile, columns: dict[Any, Any], report: ReadingReport) -> Iterator[Row]:
    """Stream the rows below the header. `columns` is the source's `data.columns`."""
    header = _find_header(file, columns)
    quoted = header.delimiter != "\t" or _tabs_are_quoted(file, report)
    has_header = not any(isinstance(column, int) for column in columns.values())
    if has_header:
        names = [cell.strip() for cell in header.cells]
        _check_header(file, header, columns, report)
    else:
        names = [str(number) for number in range(1, len(header.cells) + 1)]
        report.note(file.name, "data.columns gives numbers, so the first row is data, not a header")
    keys = [name or f"column {number}" for number, name in enumerate(names, 1)]

    for line, cells in _records(file, header.delimiter, quoted):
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
        yield Row(file.name, line, content, size)


def _wrong_width(cells: int, expected: int) -> BadRow:
    noun = "cells" if cells > 1 else "cell"
    fix = "Put quotes around a cell that holds the separator or a line break."
    return BadRow(f"has {cells} {noun} where the first row has {expected}", fix)


def _check_header(file: DataFile, header: _Header, columns: dict[Any, Any], report: ReadingReport) -> None:
    """Report what is unusual about the header, and refuse two columns of one name that would be used."""
    if header.rows_above:
        report.note(file.name, f"the header is on line {header.line}; what is above it is not read")
    if len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:]):
        message = "its header has a space after each separator; in a cell, that space is part of the text"
        report.note(file.name, f"{message}, and so are the quotes that follow it", "warning")
    names = [cell.strip() for cell in header.cells]
    normalized_names = [normalized(name) for name in names]
    for name in names:
        if count_known_names([name], columns) and normalized_names.count(normalized(name)) > 1:
            where = Place(file=file.name, line=header.line)
            raise WorkbenchError(f"two columns are named {name!r}", where=where, fix="Rename one of them.")


def _records(
    file: DataFile, delimiter: str, quoted: bool, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line and the cells of each row that is not blank."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    line = 1
    row_characters = 0

    def unreadable(error: BadRow) -> _UnreadableTable:
        return _UnreadableTable(error.message, where=Place(file=file.name, line=line), fix=error.fix)

    def measured_lines(stream: TextIO) -> Iterator[str]:
        nonlocal row_characters
        for text in bounded_lines(stream):
            if text is None:
                raise unreadable(too_large())
            row_characters += len(text)
            yield text

    with open_text(file, newline="") as stream:
        reader = csv.reader(measured_lines(stream), delimiter=delimiter, quoting=quoting, strict=strict)
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, cells
                line = reader.line_num + 1
                row_characters = 0
        except csv.Error as error:
            # csv raises one class for a cell past its size limit and for bad quoting. The row's length
            # tells them apart.
            if row_characters > MAX_ROW_CHARACTERS:
                raise unreadable(too_large()) from None
            fix = 'End the cell with a quote, and write a quote inside it as "".'
            raise unreadable(BadRow(f"a quoted cell is not closed properly ({error})", fix)) from None


def _find_header(file: DataFile, columns: dict[Any, Any]) -> _Header:
    """Choose the delimiter and the header together, by trying each delimiter on the first rows."""
    # A tie goes to the earlier delimiter and the earlier row.
    delimiters = "\t,;" if file.suffix == ".tsv" else ",;\t"
    candidates: list[tuple[tuple[int, int, int], _Header]] = []
    for delimiter in delimiters:
        candidates.extend(_header_candidates(file, delimiter, columns))
    if not candidates:  # the file is empty, or not even its first row can be read
        return _Header(",", line=0, cells=[], rows_above=0)
    _, header = max(candidates, key=lambda candidate: candidate[0])
    return header


def _header_candidates(
    file: DataFile, delimiter: str, columns: dict[Any, Any]
) -> Iterator[tuple[tuple[int, int, int], _Header]]:
    """Yield the rows that could be the header, each after its score.

    The best header has the most known column names; then the most rows with as many cells; then the most
    cells that are filled in.
    """
    top_rows: list[tuple[int, list[str]]] = []
    with suppress(_UnreadableTable):  # the rows before the error are kept
        top_rows.extend(islice(_records(file, delimiter, quoted=True, strict=False), HEADER_WITHIN_ROWS))
    widths = [sum(1 for cell in cells if cell.strip()) for _, cells in top_rows]
    for index, (line, cells) in enumerate(top_rows):
        width = widths[index]
        # A title has one cell, or at any rate fewer than the header.
        only_titles_above = max(widths[:index], default=0) < max(width, 2)
        known_names = count_known_names(cells, columns)
        # One known name, such as "text", may be a cell of data, or a title over much wider rows.
        if known_names == 1 and not (only_titles_above and width * 2 > max(widths)):
            known_names = 0
        rows_alike = 0
        if width > 1:  # with the wrong delimiter every row has one cell, which proves nothing
            rows_alike = sum(len(other) == len(cells) for _, other in top_rows)
        if known_names or only_titles_above:
            yield (known_names, rows_alike, width), _Header(delimiter, line, cells, rows_above=index)


def _tabs_are_quoted(file: DataFile, report: ReadingReport) -> bool:
    """Decide whether quotes around the cells of a tab-separated file are quoting, or part of the text.

    Spreadsheets quote a cell that needs it, and most scripts never quote. Only the whole file tells which
    of them wrote it, so it is read once as if nothing were quoted.
    """
    row_widths = set()
    has_quotes = False
    has_unclosed_quote = False
    has_typical_quoting = False
    for index, (_, cells) in enumerate(_records(file, "\t", quoted=False)):
        row_widths.add(len(cells))
        for cell in cells:
            if not cell.startswith('"'):
                continue
            has_quotes = True
            if len(cell) == 1 or not cell.endswith('"'):
                has_unclosed_quote = True
            elif index == 0 or re.search('[,"]', cell[1:-1]):
                # A writer quotes the header if it quotes everything, and else a cell with these characters.
                has_typical_quoting = True
    # A quoted tab or line break splits its cell, which leaves a quote unclosed and the rows uneven.
    looks_quoted = len(row_widths) > 1 if has_unclosed_quote else has_typical_quoting
    quoted = looks_quoted and _parses_with_quoting(file)
    if has_quotes:
        meaning = "a spreadsheet's quoting, and removed" if quoted else "part of the text"
        report.note(file.name, f"quotes at the start and end of a cell are read as {meaning}")
    return quoted


def _parses_with_quoting(file: DataFile) -> bool:
    try:
        for _ in _records(file, "\t", quoted=True):
            pass
    except _UnreadableTable:
        return False
    return True
