"""Opens a data file as text, and cuts long plain-text documents into passages."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TextIO

from workbench.data.rows import MAX_ROW_CHARACTERS, Passage, Row
from workbench.data.sources import DataFile
from workbench.errors import WorkbenchError
from workbench.findings import Place

PASSAGE_CHARACTERS = 1 << 16
"""About how much of a document is tokenized at once. A tokenizer needs over 100 bytes for each character."""
CONTEXT_CHARACTERS = 1 << 10
"""How much of its neighbours a passage is tokenized with, so that no word is split at its edges."""

_DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_COMPRESSION_NAMES = {".gz": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zst": "Zstandard"}
_DECOMPRESSION_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)
# This error handler decodes a bad byte as a lone surrogate, which no well-encoded text holds.
_UNDECODABLE = "\udcff"
codecs.register_error("workbench.mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))


def _open(file: DataFile, errors: str, newline: str | None) -> TextIO:
    encoding = "utf-8-sig" if codecs.lookup(file.encoding).name == "utf-8" else file.encoding
    if file.compression == ".zst":
        import pyarrow

        return io.TextIOWrapper(pyarrow.input_stream(file.path, "zstd"), encoding, errors, newline)
    opener = _DECOMPRESSORS.get(file.compression, open)
    stream: TextIO = opener(file.path, "rt", encoding=encoding, errors=errors, newline=newline)
    return stream


@contextmanager
def open_text(file: DataFile, newline: str | None = None) -> Iterator[TextIO]:
    """Open a file, compressed or not, and explain any decoding error that comes up while it is read."""
    try:
        with _open(file, "strict", newline) as stream:
            # UTF-16 with no byte-order mark can be valid UTF-8, with a null in every other place.
            if stream.read(16).count("\0") > 2:
                raise UnicodeError
        with _open(file, "strict", newline) as stream:
            yield stream
    except UnicodeError as error:
        line = _first_undecodable_line(file) if isinstance(error, UnicodeDecodeError) else 1
        raise WorkbenchError(
            f"not {file.encoding.upper()} text",
            where=Place(file=file.name, line=line),
            fix="Save the file as UTF-8, or set data.encoding to what it is: cp1252 for Western Windows, "
            "utf-16 for Excel's Unicode Text, gbk, shift_jis, ...",
        ) from None
    except _DECOMPRESSION_ERRORS as error:
        if not file.compression or getattr(
            error, "errno", None
        ):  # the system's, such as a lack of permission
            raise
        message = f"not a whole {_COMPRESSION_NAMES[file.compression]} file: {error}"
        fix = f"Copy the file again, or take {file.compression} off its name if it is not compressed."
        raise WorkbenchError(message, where=file.name, fix=fix) from None


def _first_undecodable_line(file: DataFile) -> int:
    """Read the file again to find the line: a `UnicodeDecodeError` gives only an offset in some buffer."""
    line = 1
    with suppress(UnicodeError, *_DECOMPRESSION_ERRORS), _open(file, "workbench.mark", None) as stream:
        while text := stream.read(PASSAGE_CHARACTERS):
            decoded, bad_byte, _ = text.partition(_UNDECODABLE)
            line += decoded.count("\n")
            if bad_byte:
                break
    return line


def bounded_lines(stream: TextIO) -> Iterator[str | None]:
    """Yield the stream's lines. A line that is too long for a row is never held in memory, and gives None."""
    while line := stream.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) <= MAX_ROW_CHARACTERS:
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = stream.readline(MAX_ROW_CHARACTERS)


def read_text(file: DataFile) -> Iterator[Row]:
    """Stream a text file as one document, in passages, so that it can be of any size."""
    with open_text(file) as stream:
        line = 1
        for passage in _passages(stream, has_lines=True):
            yield Row(file.name, line, passage, len(passage.text))
            line += passage.text.count("\n")


def in_passages(row: Row) -> list[Row]:
    """Cut a row that holds a long document into passages. Return any other row as it is."""
    content = row.content
    if not isinstance(content, Passage) or content.has_lines or len(content.text) <= PASSAGE_CHARACTERS:
        return [row]
    passages = _passages(io.StringIO(content.text, newline=""), has_lines=False)
    return [replace(row, content=passage, size=len(passage.text)) for passage in passages]


def _passages(stream: TextIO, has_lines: bool) -> Iterator[Passage]:
    def read_to_end_of_line() -> str:
        return stream.read(PASSAGE_CHARACTERS) + stream.readline(PASSAGE_CHARACTERS)

    before = ""
    text = read_to_end_of_line()
    while following := read_to_end_of_line():
        yield Passage(text, before, following[:CONTEXT_CHARACTERS], has_lines)
        before = text[-CONTEXT_CHARACTERS:]
        text = following
    yield Passage(text, before, "", has_lines)
