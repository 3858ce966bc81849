"""JSON Lines, and JSON arrays of any size, a row at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from workbench.data.json_values import invalid, parse
from workbench.data.rows import MAX_ROW_CHARACTERS, BadRow, Row, too_deep, too_large
from workbench.data.sources import DataFile
from workbench.data.text_file import bounded_lines, open_text
from workbench.errors import WorkbenchError

_WINDOW = 1 << 18
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_ARRAY_OF_TURNS = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value)"\s*:.*\]\s*\n\s*\[')
# Only finds where a row ends; `parse` then judges it, so that a fault in it does not stop the file.
_SCANNER = json.JSONDecoder(strict=False, parse_int=str)


def read_json(file: DataFile) -> Iterator[Row]:
    with open_text(file) as stream:
        start = stream.read(_WINDOW).lstrip()
        stream.seek(0)
        is_array = start.startswith("[") and not _ARRAY_OF_TURNS.match(start)
        is_indented = re.match(r"\{[ \t]*\n", start) or (file.suffix == ".json" and _spans_lines(start))
        texts = _Values(stream, file.name).rows() if is_array or is_indented else _lines(stream)
        for line, text in texts:
            if text is None:
                yield Row(file.name, line, too_large(), MAX_ROW_CHARACTERS)
            else:
                yield Row(file.name, line, _fields(text), len(text))


def _spans_lines(start: str) -> bool:
    try:
        return "\n" in start[: _SCANNER.raw_decode(start)[1]]
    except (ValueError, RecursionError):
        return False


def _lines(stream: TextIO) -> Iterator[tuple[int, str | None]]:
    for number, line in enumerate(bounded_lines(stream), 1):
        # Files joined with `cat` keep their byte-order marks.
        text = line and line.lstrip("\ufeff").strip()
        if text != "":
            yield number, text


def _fields(text: str) -> dict[str, Any] | BadRow:
    try:
        value = parse(text)
    except BadRow as fault:
        return fault
    if isinstance(value, str | list):
        return {"text" if isinstance(value, str) else "messages": value}
    return value if isinstance(value, dict) else BadRow(f"is {text[:20]}, not an object with fields")


class _Values:
    """The items of a top-level array, or values that follow one another, as text."""

    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream, self._name = stream, name
        self._text, self._at, self._line = "", 0, 1

    def rows(self) -> Iterator[tuple[int, str | None]]:
        while character := self._peek():
            if character != "[":
                yield self._line, self._value()
                continue
            self._advance(self._at + 1)
            while self._peek() != "]":
                yield self._line, self._value()
                if self._peek() == ",":
                    self._advance(self._at + 1)
                elif self._peek() != "]":
                    problem = "a comma is missing" if self._peek() else "the file ends before its closing ]"
                    raise self._stop(BadRow(f"not valid JSON: {problem}"))
            self._advance(self._at + 1)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        more = self._stream.read(max(_WINDOW, len(self._text) - self._at))
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _peek(self) -> str:
        while True:
            space = _SPACE.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> str | None:
        while True:
            try:
                end = _SCANNER.raw_decode(self._text, self._at)[1]
            except RecursionError:
                raise self._stop(too_deep()) from None
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                line = self._line + self._text.count("\n", self._at, error.pos)
                if may_go_on and len(self._text) - self._at > MAX_ROW_CHARACTERS:
                    raise self._stop(too_large()) from None
                if not (may_go_on and self._read_more()):
                    self._line = line
                    raise self._stop(invalid(error)) from None
            else:
                text = self._text[self._at : end]
                self._advance(end)
                return text if len(text) <= MAX_ROW_CHARACTERS else None

    def _stop(self, fault: BadRow) -> WorkbenchError:
        fix = fault.fix or "Correct the file there; the rows after it cannot be told apart."
        return WorkbenchError(fault.message, where=f"{self._name}:{self._line}", fix=fix)
