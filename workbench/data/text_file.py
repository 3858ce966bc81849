"""Opening a data file as text, and reading a plain one."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TextIO

from workbench.data.rows import MAX_ROW_CHARACTERS, Passage, Row
from workbench.data.sources import DataFile
from workbench.errors import WorkbenchError

PASSAGE_CHARACTERS = 1 << 16
CONTEXT_CHARACTERS = 1 << 10

_UNDECODABLE = "\udcff"
codecs.register_error("workbench.mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))


def _open(file: DataFile, errors: str, newline: str | None) -> TextIO:
    encoding = "utf-8-sig" if codecs.lookup(file.encoding).name == "utf-8" else file.encoding
    if file.path.suffix.lower() == ".gz":
        return gzip.open(file.path, "rt", encoding=encoding, errors=errors, newline=newline)
    return open(file.path, encoding=encoding, errors=errors, newline=newline)


@contextmanager
def open_text(file: DataFile, newline: str | None = None) -> Iterator[TextIO]:
    try:
        with _open(file, "strict", newline) as stream:
            # UTF-16 with no byte-order mark is valid UTF-8, with a null in every other place.
            if stream.read(16).count("\0") > 2:
                raise UnicodeError
            stream.seek(0)
            yield stream
    except UnicodeError as error:
        line = _first_undecodable_line(file) if isinstance(error, UnicodeDecodeError) else 1
        raise WorkbenchError(
            f"not {file.encoding.upper()} text",
            where=f"{file.name}:{line}",
            fix="Save the file as UTF-8, or set data.encoding to what it is: cp1252 for Western Windows, "
            "utf-16 for Excel's Unicode Text, gbk, shift_jis, ...",
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        fix = "Copy the file again, or take .gz off its name if it is not compressed."
        raise WorkbenchError(f"not a whole gzip file: {error}", where=file.name, fix=fix) from None


def _first_undecodable_line(file: DataFile) -> int:
    line = 1
    try:
        with _open(file, "workbench.mark", None) as stream:
            while text := stream.read(PASSAGE_CHARACTERS):
                good, mark, _ = text.partition(_UNDECODABLE)
                line += good.count("\n")
                if mark:
                    break
    except (UnicodeError, gzip.BadGzipFile, EOFError, zlib.error):
        pass
    return line


def bounded_lines(stream: TextIO) -> Iterator[str | None]:
    """The stream's lines, with None for one past the limit, which is never held whole."""
    while line := stream.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) <= MAX_ROW_CHARACTERS:
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = stream.readline(MAX_ROW_CHARACTERS)


def read_text(file: DataFile) -> Iterator[Row]:
    """The file as one document, in passages, so that it can be of any size."""
    with open_text(file) as stream:
        line = 1
        for passage in _passages(stream, has_lines=True):
            yield Row(file.name, line, passage, len(passage.text))
            line += passage.text.count("\n")


def in_passages(row: Row) -> list[Row]:
    """A long document from a row, cut up likewise: a tokenizer needs over 100 bytes for each character."""
    content = row.content
    if not isinstance(content, Passage) or content.has_lines or len(content.text) <= PASSAGE_CHARACTERS:
        return [row]
    passages = _passages(io.StringIO(content.text, newline=""), has_lines=False)
    return [replace(row, content=passage, size=len(passage.text)) for passage in passages]


def _passages(stream: TextIO, has_lines: bool) -> Iterator[Passage]:
    def read() -> str:
        return stream.read(PASSAGE_CHARACTERS) + stream.readline(PASSAGE_CHARACTERS)

    before, text = "", read()
    while following := read():
        yield Passage(text, before, following[:CONTEXT_CHARACTERS], has_lines)
        before, text = text[-CONTEXT_CHARACTERS:], following
    yield Passage(text, before, "", has_lines)
