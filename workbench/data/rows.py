"""A row of a data file, the limits on its size, and the error for a row that cannot be used."""

from dataclasses import dataclass
from typing import Any

from workbench.findings import Place
from workbench.scoring.cases import RowValues

MAX_ROW_CHARACTERS = 16 << 20
MAX_NESTING = 64


class BadRow(Exception):
    """An error that spoils only one row, so that `data.skip_bad_rows` can leave the row out.

    It carries no place: `ReadingReport.reject` adds the file and line.
    """

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix


class BadCell(str):
    """A spreadsheet's cell that has no value, such as `#N/A`. It spoils a row only if its column is used."""

    problem: str
    fix: str

    def __new__(cls, text: str, problem: str, fix: str) -> "BadCell":
        cell = super().__new__(cls, text)
        cell.problem = problem
        cell.fix = fix
        return cell


def refuse_bad_cell(value: Any) -> None:
    """Raise `BadRow` if the value is a `BadCell`."""
    if isinstance(value, BadCell):
        raise BadRow(f"holds {value.problem}", value.fix)


def too_large() -> BadRow:
    """Make the error for a row of more than `MAX_ROW_CHARACTERS`."""
    return BadRow(f"longer than the limit of {MAX_ROW_CHARACTERS:,} characters a row", "Split the row.")


def too_deep() -> BadRow:
    """Make the error for a row whose lists and objects nest deeper than `MAX_NESTING`."""
    return BadRow(f"nested deeper than the limit of {MAX_NESTING} levels", "Flatten the row.")


def checked(text: str) -> str:
    """Return `text`, or raise `BadRow` if a tokenizer cannot take it."""
    if len(text) > MAX_ROW_CHARACTERS:
        raise too_large()
    try:
        text.encode()
    except UnicodeEncodeError as error:
        # JSON can spell a lone surrogate, such as "\ud83d", which is left when an emoji is cut in two.
        half = ascii(text[error.start])
        raise BadRow(f"holds {half}, half of a character", "Delete it, or restore the other half.") from None
    return text


@dataclass(slots=True)
class Passage:
    """A plain-text document, or one piece of a document that is too long to tokenize at once."""

    text: str
    before: str = ""
    """The end of the previous passage. It is empty if this passage starts its document."""
    after: str = ""
    """The start of the next passage. It is empty if this passage ends its document."""
    has_lines: bool = False
    """Whether its line breaks are those of the file, as in a text file and unlike in a JSON string."""


@dataclass(slots=True)
class Row:
    """One record of a data file, or one passage of a long document, with where it came from."""

    file: str
    line: int
    """The line that it starts on. Where rows have no lines, as in Parquet, the row's number."""
    content: Any
    """From a file's reader: a dict of fields, a `Passage` or a `BadRow`. Once `reading.SourceReader` has
    understood it: a `Passage` or a `shapes.Chat`."""
    size: int = 0
    """About how many characters it holds. Batches are bounded by this."""
    number: int = 0
    """Its position in the whole source, from 1, bad rows included. A document's passages share a number."""
    is_of_table: bool = False
    """Whether its file can hold a list or an object only as text, as a CSV file or a spreadsheet can."""
    values: RowValues | None = None
    """For a chat, what the user's scoring functions are told of it."""

    @property
    def place(self) -> Place:
        """The file and line, for messages."""
        return Place(file=self.file, line=self.line)
