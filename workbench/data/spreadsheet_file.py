"""Reads one sheet of an Excel workbook, through openpyxl. Every cell becomes text, as in a CSV file."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import chain, islice
from typing import Any
from zipfile import ZipFile

from workbench.data.columns import list_names
from workbench.data.report import ReadingReport
from workbench.data.rows import BadCell, Row
from workbench.data.sources import DataFile
from workbench.data.tables import HEADER_WITHIN_ROWS, Record, best_header, named_rows
from workbench.errors import WorkbenchError

MAX_UNPACKED_BYTES = 512 << 20
MAX_ROWS = 1 << 20
"""Excel's own limit."""

# openpyxl's streaming reader passes over these, so they are looked up in the sheet's XML.
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})"')
_HIDDEN_ROW = re.compile(rb'<(?:\w+:)?row [^<>]*hidden="(?:1|true)"')
_FORMULA = re.compile(rb"<(?:\w+:)?f[ />]")
# Number formats such as 000, 0.00, #,##0 and 0.0%.
_SIMPLE_FORMAT = re.compile(r"(?P<thousands>#,##)?(?P<whole>0{1,30})(?:\.(?P<decimals>0{1,30}))?(?P<unit>%?)")
_AS_TEXT = "To have it otherwise, make the column text in the spreadsheet."


def read_spreadsheet(file: DataFile, columns: dict[Any, Any], report: ReadingReport) -> Iterator[Row]:
    """Stream the rows of the sheet that `file` names, or else of the one that looks most like data."""
    try:
        with ZipFile(file.path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > MAX_UNPACKED_BYTES:
            message = f"unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 20} MiB"
            raise WorkbenchError(message, where=file.name, fix="Save the sheet as CSV UTF-8.")
        with ExitStack() as stack:
            book = stack.enter_context(_open(file, data_only=True))
            sheet = _choose_sheet(file, book, columns, report)
            with sheet._get_source() as source:
                xml = source.read()
            if _HIDDEN_ROW.search(xml):
                message = "some rows are hidden or filtered out, and are read like the others"
                report.note(file.name, message, "warning", "Delete those that are not to be trained on.")
            formulas = None
            if _FORMULA.search(xml):
                formulas = stack.enter_context(_open(file, data_only=False))[sheet.title]
            records = _records(file, sheet, report, formulas, _merged_cells(xml))
            del xml
            top_rows = _top_rows(records)
            header = best_header(top_rows, columns)
            fitted = _fitted(file, chain(top_rows, records), len(header.cells), report)
            yield from named_rows(file.name, header, fitted, columns, report)
    except WorkbenchError:
        raise
    except Exception as error:  # the errors of openpyxl, zipfile and the XML parser share no base class
        fix = "Open it, and save it again as .xlsx with no password, or as CSV UTF-8."
        message = f"not a readable Excel workbook: {str(error)[:200]}"
        raise WorkbenchError(message, where=file.name, fix=fix) from None


def _open(file: DataFile, data_only: bool) -> "closing[Any]":
    """Open a workbook. With `data_only`, a formula's cell holds the result that was saved with it."""
    from openpyxl import load_workbook

    # It warns of each feature that it would lose in saving, while it streams the rows too.
    warnings.filterwarnings("ignore", module="openpyxl")
    book = load_workbook(file.path, read_only=True, data_only=data_only, keep_links=False)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs record too few rows, and the rest would be lost
    return closing(book)


def _choose_sheet(file: DataFile, book: Any, columns: dict[Any, Any], report: ReadingReport) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if file.sheet is not None:
        if file.sheet not in sheets:
            fix = f"Its sheets are {list_names(sheets)}."
            raise WorkbenchError(f"there is no sheet {file.sheet!r}", where=file.name, fix=fix)
        return sheets[file.sheet]
    ranks = {}
    for title, sheet in sheets.items():
        unheard = ReadingReport(file.name, skip_bad_rows=False)
        score = best_header(_top_rows(_records(file, sheet, unheard, None, {})), columns).score
        if score.width:
            ranks[title] = (sheet.sheet_state == "visible", min(score.known_names, 2), score.width > 1)
    if not ranks:
        return book.worksheets[0]
    chosen = max(ranks, key=ranks.__getitem__)
    if others := [title for title in ranks if title != chosen]:
        message = f"the sheet {chosen!r} is read, and not {list_names(map(repr, others), 5)}"
        report.note(file.name, message, "warning", f"Name the one to read, as in {file.name}:{others[0]}")
    return sheets[chosen]


def _merged_cells(xml: bytes) -> dict[int, list[tuple[int, int]]]:
    """By a row's number, the column's index and the last row of each merged range that starts in it."""
    from openpyxl.utils import column_index_from_string

    merged = defaultdict(list)
    for column, top, bottom in _MERGED.findall(xml):
        merged[int(top)].append((column_index_from_string(column.decode()) - 1, int(bottom)))
    return merged


def _records(
    file: DataFile, sheet: Any, report: ReadingReport, formulas: Any, merged: dict[int, list[tuple[int, int]]]
) -> Iterator[Record]:
    """Yield the rows that are not blank. `formulas` is the same sheet with its formulas, if it has any."""
    rows_of_formulas = formulas.iter_rows() if formulas else iter(())
    merged_above: dict[int, tuple[int, str]] = {}  # by column: the range's last row, and its text
    for line, row in enumerate(sheet.iter_rows(), 1):
        if line > MAX_ROWS:
            raise ValueError(f"it has more than {MAX_ROWS:,} rows")
        cells = [_text_of(cell, file, report) for cell in row]
        for index, written in enumerate(next(rows_of_formulas, ())):
            # A result that is the empty text has the type `str`.
            if written.data_type == "f" and row[index].value is None and row[index].data_type != "str":
                fix = "Open the workbook in a spreadsheet program, and save it again."
                problem = f"the formula in {written.coordinate}, which has never been calculated"
                cells[index] = BadCell("=", problem, fix)
        if not any(map(str.strip, cells)):
            continue
        # Only the first of the cells that are merged holds their text, which is meant for each row.
        merged_above = {index: above for index, above in merged_above.items() if above[0] >= line}
        for index, (_, text) in merged_above.items():
            cells += [""] * (index + 1 - len(cells))
            cells[index] = text
        for index, last_row in merged.get(line, ()):
            merged_above[index] = (last_row, cells[index] if index < len(cells) else "")
        yield line, cells


def _top_rows(records: Iterator[Record]) -> list[Record]:
    """Take the first rows, and make them equally wide: a sheet does not store a row's blank end."""
    top_rows = list(islice(records, HEADER_WITHIN_ROWS))
    width = max((len(cells) for _, cells in top_rows), default=0)
    return [(line, cells + [""] * (width - len(cells))) for line, cells in top_rows]


def _fitted(file: DataFile, records: Iterator[Record], width: int, report: ReadingReport) -> Iterator[Record]:
    """Make each row as wide as the header. Unlike in a CSV file, a cell to its right displaces no other."""
    for line, cells in records:
        if any(map(str.strip, cells[width:])):
            report.note(f"{file.name}:{line}", "cells to the right of the header are not read")
        if any(map(str.strip, cells[:width])):
            yield line, (cells + [""] * width)[:width]


def _text_of(cell: Any, file: DataFile, report: ReadingReport) -> str:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return BadCell(value, f"the spreadsheet's error {value} in {cell.coordinate}", "Correct the formula.")
    if isinstance(value, str):
        if "_x" not in value:
            return value
        from openpyxl.utils.escape import unescape

        return str(unescape(value))  # Excel writes a carriage return as _x000D_
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, date | time | timedelta):
        message = "dates and times are read as 2026-01-31 14:30:00 is written, however the sheet shows them"
        report.note(file.name, message, "warning", _AS_TEXT)
        return str(value.date() if isinstance(value, datetime) and value.time() == time() else value)
    return _number_as_shown(value, cell.number_format, file, report)


def _number_as_shown(value: float, number_format: str, file: DataFile, report: ReadingReport) -> str:
    # Excel shows 15 digits, so that 0.1 + 0.2 is 0.3.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    style = _SIMPLE_FORMAT.fullmatch(number_format)
    if not style:
        if number_format.lower() not in ("general", "@"):
            message = f"numbers with the format {number_format[:40]} are read without it"
            report.note(file.name, message, "warning", _AS_TEXT)
        return f"{number:f}"
    if style["unit"]:
        number *= 100
    decimals = len(style["decimals"] or "")
    shown = number.quantize(Decimal(1).scaleb(-decimals), ROUND_HALF_UP, Context(prec=400))
    if shown != number:
        message = (
            f"numbers with the format {number_format} are read as the sheet shows them, which is rounded"
        )
        report.note(file.name, message, "warning", "To keep their digits, give them the format General.")
    whole, point, fraction = format(shown.copy_abs(), ",f" if style["thousands"] else "f").partition(".")
    sign = "-" if shown < 0 else ""
    return f"{sign}{whole.zfill(len(style['whole']))}{point}{fraction}{style['unit']}"
