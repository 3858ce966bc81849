"""Reads JSON Lines, and JSON arrays of any size, one row at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from workbench.data.json_tables import rows_of_table
from workbench.data.json_values import invalid_json, parse
from workbench.data.rows import MAX_ROW_CHARACTERS, BadRow, Row, too_deep, too_large
from workbench.data.sources import DataFile
from workbench.data.text_file import bounded_lines, open_text
from workbench.errors import WorkbenchError
from workbench.findings import Place

MAX_TABLE_CHARACTERS = 256 << 20
# The characters that are read at a time.
_WINDOW = 1 << 18
# A number, literal or escape that the window cuts short is reported at most this far from the window's end.
_LONGEST_TOKEN = 16
_WHITE_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
# JSON Lines whose rows are bare lists of turns also start with "[", but are not one array.
_LINES_OF_TURNS = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value)"\s*:.*\]\s*\n\s*\[')
_INDENTED_OBJECT = re.compile(r"\{[ \t]*\n")
_OBJECT_OF_CONTAINERS = re.compile(r'\{\s*"[^"]*"\s*:\s*[\[{]')
# This lenient decoder only finds where a row ends. `parse` then checks the row, so that a repeated key or a
# huge number spoils that row and not the rest of the file.
_SCANNER = json.JSONDecoder(strict=False, parse_int=str)

RowText = tuple[int, str | None]
"""The line that a row starts on, and its JSON. None stands for a row that is too long."""


def read_json(file: DataFile) -> Iterator[Row]:
    """Stream the rows of a JSON file. Its content tells its layout, since suffixes are often wrong."""
    with open_text(file) as stream:
        start = stream.read(_WINDOW).lstrip()
    if table := _whole_table(file, start):
        size = file.path.stat().st_size // len(table)
        yield from (Row(file.name, number, fields, size) for number, fields in enumerate(table, 1))
        return
    with open_text(file) as stream:
        if _is_json_lines(file, start):
            texts = _split_lines(stream)
        else:
            texts = _ValueSplitter(stream, file.name).rows()
        for line, text in texts:
            if text is None:
                yield Row(file.name, line, too_large(), MAX_ROW_CHARACTERS)
            else:
                yield Row(file.name, line, _parse_fields(text), len(text))


def _whole_table(file: DataFile, start: str) -> list[dict[str, Any]] | None:
    """Return the rows of a file that is one object with a table in it. Such a file cannot be streamed."""
    if not _OBJECT_OF_CONTAINERS.match(start) or "\n{" in start:
        return None
    with open_text(file) as stream:
        text = stream.read(MAX_TABLE_CHARACTERS + 1)
    if len(text) > MAX_TABLE_CHARACTERS and "\n{" not in text:
        message = f"one JSON object, longer than the limit of {MAX_TABLE_CHARACTERS:,} characters"
        fix = 'Save it with one row a line. In pandas, that is to_json(path, orient="records", lines=True).'
        raise WorkbenchError(message, where=file.name, fix=fix)
    try:
        return rows_of_table(parse(text))
    except BadRow:  # reading it row by row says where
        return None


def _is_json_lines(file: DataFile, start: str) -> bool:
    """Whether the file that begins with `start` has one row on each line."""
    if start.startswith("[") and not _LINES_OF_TURNS.match(start):
        return False
    if _INDENTED_OBJECT.match(start):
        return False
    return not (file.suffix == ".json" and _first_value_spans_lines(start))


def _first_value_spans_lines(start: str) -> bool:
    try:
        _, end = _SCANNER.raw_decode(start)
    except (ValueError, RecursionError):
        return False
    return "\n" in start[:end]


def _split_lines(stream: TextIO) -> Iterator[RowText]:
    for number, line in enumerate(bounded_lines(stream), 1):
        if line is None:
            yield number, None
        elif text := line.lstrip("\ufeff").strip():  # files joined with `cat` keep their byte-order marks
            yield number, text


def _parse_fields(text: str) -> dict[str, Any] | BadRow:
    """Parse a row. A bare string is a document, and a bare list is a conversation."""
    try:
        value = parse(text)
    except BadRow as error:
        return error
    if isinstance(value, dict):
        return value
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, list):
        return {"messages": value}
    return BadRow(f"is {text[:20]}, not an object with fields")


def is_unterminated_string(error: json.JSONDecodeError) -> bool:
    """Tell whether the decoder ran out of text inside a string.

    `json` raises one class for every syntax error, and places this one at the string's opening quote, where
    other errors can be too. Only its message tells them apart.
    """
    return error.msg.startswith("Unterminated")


class _ValueSplitter:
    """Splits a stream into the items of top-level arrays, or into values that follow one another.

    It holds only a window of the stream, which grows until it contains the whole of the next value.
    """

    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream = stream
        self._name = name
        self._window = ""
        self._position = 0  # in the window
        self._line = 1  # of that position, in the file

    def rows(self) -> Iterator[RowText]:
        """Yield each value's text. A syntax error ends the file, since the next row cannot be found."""
        while character := self._peek():
            if character == "[":
                yield from self._array_items()
            else:
                yield self._line, self._take_value()

    def _array_items(self) -> Iterator[RowText]:
        self._advance_to(self._position + 1)
        while self._peek() != "]":
            yield self._line, self._take_value()
            following = self._peek()
            if following == ",":
                self._advance_to(self._position + 1)
            elif following != "]":
                problem = "a comma is missing" if following else "the file ends before its closing ]"
                raise self._fatal(BadRow(f"not valid JSON: {problem}"))
        self._advance_to(self._position + 1)

    def _advance_to(self, position: int) -> None:
        self._line += self._window.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Drop what has been consumed and extend the window. Return False at the end of the file."""
        unread = self._window[self._position :]
        # Doubling the window keeps the time for a long value linear, though each try scans it from its start.
        more = self._stream.read(max(_WINDOW, len(unread)))
        self._window = unread + more
        self._position = 0
        return bool(more)

    def _peek(self) -> str:
        """Skip white space and return the next character, or "" at the end of the file."""
        while True:
            if space := _WHITE_SPACE.match(self._window, self._position):
                self._advance_to(space.end())
            if self._position < len(self._window) or not self._read_more():
                return self._window[self._position : self._position + 1]

    def _take_value(self) -> str | None:
        """Consume the next value and return its text, or None if it is longer than a row may be."""
        while True:
            try:
                _, end = _SCANNER.raw_decode(self._window, self._position)
            except RecursionError:
                raise self._fatal(too_deep()) from None
            except json.JSONDecodeError as error:
                is_cut_short = is_unterminated_string(error) or error.pos > len(self._window) - _LONGEST_TOKEN
                error_line = self._line + self._window.count("\n", self._position, error.pos)
                if is_cut_short and len(self._window) - self._position > MAX_ROW_CHARACTERS:
                    raise self._fatal(too_large()) from None
                if is_cut_short and self._read_more():
                    continue
                self._line = error_line
                raise self._fatal(invalid_json(error)) from None
            text = self._window[self._position : end]
            self._advance_to(end)
            return text if len(text) <= MAX_ROW_CHARACTERS else None

    def _fatal(self, error: BadRow) -> WorkbenchError:
        """Turn a row's error into one that `data.skip_bad_rows` does not skip."""
        fix = error.fix or "Correct the file there; the rows after it cannot be told apart."
        return WorkbenchError(error.message, where=Place(file=self._name, line=self._line), fix=fix)
