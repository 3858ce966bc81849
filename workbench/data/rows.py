"""A row as it comes from a file, and the limits on one."""

from dataclasses import dataclass
from typing import Any

MAX_ROW_CHARACTERS = 16 << 20
MAX_NESTING = 64


class BadRow(Exception):
    """A fault of one row, which `data.skip_bad_rows` can leave out."""

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix


def too_large() -> BadRow:
    return BadRow(f"longer than the limit of {MAX_ROW_CHARACTERS:,} characters a row", "Split the row.")


def too_deep() -> BadRow:
    return BadRow(f"nested deeper than the limit of {MAX_NESTING} levels", "Flatten the row.")


def checked(text: str) -> str:
    """`text`, if a tokenizer can take it."""
    if len(text) > MAX_ROW_CHARACTERS:
        raise too_large()
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise BadRow(f"holds {half}, half of a character", "Delete it, or restore the other half.") from None
    return text


@dataclass(slots=True)
class Passage:
    """A document, or a stretch of a long one with the text on either side of it."""

    text: str
    before: str = ""
    after: str = ""
    has_lines: bool = False


@dataclass(slots=True)
class Row:
    file: str
    line: int
    content: Any
    """A reader gives a mapping of fields, a Passage or a BadRow; shapes.py makes a Passage or Chat of it."""
    size: int = 0
    number: int = 0

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"
