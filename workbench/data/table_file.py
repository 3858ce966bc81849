"""Reads CSV and TSV files as spreadsheets and scripts save them. Every cell stays text."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, TextIO

from workbench.data.columns import count_known_names
from workbench.data.report import ReadingReport
from workbench.data.rows import MAX_ROW_CHARACTERS, BadRow, Row, too_large
from workbench.data.sources import DataFile
from workbench.data.tables import HEADER_WITHIN_ROWS, Header, Record, best_header, is_numbered, named_rows
from workbench.data.text_file import bounded_lines, open_text
from workbench.errors import WorkbenchError
from workbench.findings import Place

_FENCE = re.compile(r"(`{3,}|~{3,}) ?\w{0,20}")
_MAX_ROWS_ABOVE_FENCE = 3
_MARKDOWN_RULE = re.compile(r"\s*(:?-+:?)?\s*")


class _Layout(NamedTuple):
    """One way to read the file."""

    delimiter: str
    header: Header
    fence_line: int
    """The line of the Markdown fence that opens the table, as in one copied from a chat. 0: it has none."""


class _UnreadableTable(WorkbenchError):
    """The file cannot be split into rows with the delimiter and quoting that were tried."""


def read_table(file: DataFile, columns: dict[Any, Any], report: ReadingReport, fences: bool) -> Iterator[Row]:
    """Stream the rows below the header. `columns` is the source's `data.columns`.

    Without `fences`, a Markdown fence is a row like any other.
    """
    delimiter, header, fence_line = _find_layout(file, columns, fences)
    quoted = delimiter in ",;" or _cells_are_quoted(file, delimiter, report)
    is_spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    if is_spaced and not is_numbered(columns):
        message = "its header has a space after each separator; in a cell, that space is part of the text"
        report.note(file.name, f"{message}, and so are the quotes that follow it", "warning")
    records = _records(file, delimiter, quoted)
    if fence_line:
        records = _within_fence(file, records, fence_line, report)
    return named_rows(file.name, header, records, columns, report)


def _is_fence(cells: list[str]) -> bool:
    return bool(_FENCE.fullmatch(cells[0].strip())) and not any(map(str.strip, cells[1:]))


def _within_fence(
    file: DataFile, records: Iterator[Record], fence_line: int, report: ReadingReport
) -> Iterator[Record]:
    report.note(file.name, f"line {fence_line} opens a Markdown fence; only what is inside it is read")
    for line, cells in records:
        if line <= fence_line:
            continue
        if _is_fence(cells):
            if next(records, None):
                message = f"the text after the fence that closes on line {line} is not read"
                report.note(file.name, message, "warning", "If it holds rows, take the fences out.")
            return
        yield line, cells


def _records(file: DataFile, delimiter: str, quoted: bool, strict: bool = True) -> Iterator[Record]:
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


def _find_layout(file: DataFile, columns: dict[Any, Any], fences: bool) -> _Layout:
    """Choose the delimiter and the header together, by trying each delimiter on the first rows."""
    delimiters = "\t,;" if file.suffix == ".tsv" else ",;\t"  # a tie goes to the earlier one
    layouts = [_layout_with(delimiter, file, columns, fences) for delimiter in delimiters]
    best = max(layouts, key=lambda layout: layout.header.score)
    # Text often holds a bar, so bars separate cells only if they show more of a header, or nothing else does.
    barred = _layout_with("|", file, columns, fences)
    score, barred_score = best.header.score, barred.header.score
    wants_whole_lines = {*columns.values()} - {None} == {1}
    is_unsplit = (
        not score.known_names and not wants_whole_lines and barred_score.rows_alike > score.rows_alike
    )
    if barred_score.known_names <= score.known_names and not is_unsplit:
        return best
    below = (cells for line, cells in _records(file, "|", quoted=False) if line > barred.header.line)
    if (cells := next(below, None)) and all(map(_MARKDOWN_RULE.fullmatch, cells)):
        where = Place(file=file.name, line=barred.header.line)
        fix = "Paste it into a spreadsheet, or save it as CSV."
        raise WorkbenchError("a Markdown table, whose cells are padded and escaped", where=where, fix=fix)
    return barred


def _layout_with(delimiter: str, file: DataFile, columns: dict[Any, Any], fences: bool) -> _Layout:
    top_rows: list[Record] = []
    with suppress(_UnreadableTable):  # the rows before the error are kept
        top_rows.extend(islice(_records(file, delimiter, quoted=True, strict=False), HEADER_WITHIN_ROWS))
    for index, (line, cells) in enumerate(top_rows[: _MAX_ROWS_ABOVE_FENCE + 1] if fences else []):
        if count_known_names(cells, columns):
            break
        if _is_fence(cells) and (inside := [row for row in top_rows[index:] if not _is_fence(row[1])]):
            return _Layout(delimiter, best_header(inside, columns), line)
    return _Layout(delimiter, best_header(top_rows, columns), 0)


def _cells_are_quoted(file: DataFile, delimiter: str, report: ReadingReport) -> bool:
    """Decide whether quotes around cells between tabs or bars are quoting, or part of the text.

    Spreadsheets quote a cell that needs it, and most scripts never quote. Only the whole file tells which
    of them wrote it, so it is read once as if nothing were quoted.
    """
    row_widths = set()
    has_quotes = False
    has_unclosed_quote = False
    has_typical_quoting = False
    for index, (_, cells) in enumerate(_records(file, delimiter, quoted=False)):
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
    # A quoted delimiter or line break splits its cell, which leaves a quote unclosed and the rows uneven.
    looks_quoted = len(row_widths) > 1 if has_unclosed_quote else has_typical_quoting
    quoted = looks_quoted and _parses_with_quoting(file, delimiter)
    if has_quotes:
        meaning = "a spreadsheet's quoting, and removed" if quoted else "part of the text"
        report.note(file.name, f"quotes at the start and end of a cell are read as {meaning}")
    return quoted


def _parses_with_quoting(file: DataFile, delimiter: str) -> bool:
    try:
        for _ in _records(file, delimiter, quoted=True):
            pass
    except _UnreadableTable:
        return False
    return True
