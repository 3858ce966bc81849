"""CSV and TSV as spreadsheets save them. Cells stay text."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from workbench.data.columns import count_known, normal
from workbench.data.report import ReadingReport
from workbench.data.rows import MAX_ROW_CHARACTERS, BadRow, Row, too_large
from workbench.data.sources import DataFile
from workbench.data.text_file import bounded_lines, open_text
from workbench.errors import WorkbenchError

HEADER_WITHIN_ROWS = 20

Record = tuple[int, list[str]]


def read_table(file: DataFile, columns: dict[Any, Any], report: ReadingReport) -> Iterator[Row]:
    delimiter, above, (header_line, header) = _find_header(file, columns)
    records = _records(file, delimiter, quoted=delimiter != "\t" or _tabs_are_quoted(file, report))
    names = [name.strip() for name in header]
    if any(isinstance(column, int) for column in columns.values()):
        report.note(file.name, "data.columns gives numbers, so the first row is data, not a header")
        header_line, names = 0, [str(number) for number in range(1, len(header) + 1)]
    elif above:
        report.note(file.name, f"the header is on line {header_line}; what is above it is not read")
    if header_line and len(header) > 1 and all(name.startswith(" ") for name in header[1:]):
        message = "its header has a space after each separator; in a cell, that space is part of the text"
        report.note(file.name, f"{message}, and so are the quotes that follow it", "warning")
    for name in names:
        if count_known([name], columns) and [normal(other) for other in names].count(normal(name)) > 1:
            where = f"{file.name}:{header_line}"
            raise WorkbenchError(f"two columns are named {name!r}", where=where, fix="Rename one of them.")
    keys = [name or f"column {number}" for number, name in enumerate(names, 1)]
    for line, cells in records:
        if line <= header_line:
            continue
        size, count = sum(map(len, cells)), len(cells)
        content: Any = dict(zip(keys, cells, strict=False))
        if size > MAX_ROW_CHARACTERS:
            content = too_large()
        elif any(names[count:]) or any(map(str.strip, cells[len(names) :])):
            fix = "Put quotes around a cell that holds the separator or a line break."
            content = BadRow(f"has {count} cell{'s' * (count > 1)} where the first row has {len(names)}", fix)
        elif header_line and cells == header and len(cells) > 1:
            content = BadRow("repeats the header", "Delete the line.")
        yield Row(file.name, line, content, size)


def _records(file: DataFile, delimiter: str, quoted: bool, strict: bool = True) -> Iterator[Record]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    line = 1
    with open_text(file, newline="") as stream:
        # In place of an overlong line the reader gets None, which it refuses.
        lines: Any = bounded_lines(stream)
        reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=strict)
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            fault = BadRow(
                f"a quoted cell is not closed properly ({error})",
                'End the cell with a quote, and write a quote inside it as "".',
            )
            fault = too_large() if re.search("field limit|NoneType", str(error)) else fault
            raise _Unreadable(fault.message, where=f"{file.name}:{line}", fix=fault.fix) from None


class _Unreadable(WorkbenchError):
    pass


def _find_header(file: DataFile, columns: dict[Any, Any]) -> tuple[str, int, Record]:
    """The separator, the number of rows above the header, and the header: the row with most known names."""
    candidates = []
    for delimiter in "\t,;" if file.suffix == ".tsv" else ",;\t":
        top: list[Record] = []
        with suppress(_Unreadable):
            top.extend(islice(_records(file, delimiter, quoted=True, strict=False), HEADER_WITHIN_ROWS))
        widths = [sum(1 for cell in cells if cell.strip()) for _, cells in top]
        for above, (_, cells) in enumerate(top):
            known, width = count_known(cells, columns), widths[above]
            is_below_titles = max(widths[:above], default=0) < max(width, 2)
            # One known name makes no header of a row of data, nor of a title over wider rows.
            if known < 2 and not (is_below_titles and width * 2 > max(widths)):
                known = 0
            alike = sum(len(other) == len(cells) for _, other in top) if width > 1 else 0
            if known or is_below_titles:
                candidates.append(((known, alike, width), delimiter, above, top[above]))
    if not candidates:
        return ",", 0, (0, [])
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _tabs_are_quoted(file: DataFile, report: ReadingReport) -> bool:
    """Spreadsheets quote a cell that needs it, and most scripts never do. Only the whole file tells which."""
    widths, has_open_cell, has_reason, has_quotes = set(), False, False, False
    for index, (_, cells) in enumerate(_records(file, "\t", quoted=False)):
        widths.add(len(cells))
        for cell in cells:
            if cell.startswith('"'):
                has_quotes = True
                is_closed = len(cell) > 1 and cell.endswith('"')
                has_open_cell |= not is_closed
                has_reason |= is_closed and (index == 0 or bool(re.search('[,"]', cell[1:-1])))
    quoted = len(widths) > 1 if has_open_cell else has_reason
    try:
        quoted = quoted and all(_records(file, "\t", quoted=True))
    except _Unreadable:
        quoted = False
    if has_quotes:
        meaning = "a spreadsheet's quoting, and removed" if quoted else "part of the text"
        report.note(file.name, f"quotes at the start and end of a cell are read as {meaning}")
    return quoted
