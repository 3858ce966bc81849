"""Documents joined with EOS and cut into blocks."""

import hashlib
from array import array
from bisect import bisect_left
from typing import Any

from workbench.data.report import ReadingReport
from workbench.data.rows import Passage, Row
from workbench.data.store import StoreWriter, Tokens, digest_of
from workbench.data.template import special_tokens


class TextEncoder:
    def __init__(
        self, tokenizer: Any, opening: list[int], block_size: int, report: ReadingReport, writer: StoreWriter
    ) -> None:
        self._backend, self._opening, self._eos = tokenizer.backend_tokenizer, opening, tokenizer.eos_token_id
        self._special = special_tokens(tokenizer)
        self._block_size, self._report, self._writer = block_size, report, writer
        self._block = array("I")
        self._block_start: tuple[Row, int]
        self._document = hashlib.blake2b(digest_size=8)
        self._seam: tuple[int, int] | None = None

    def render(self, row: Row) -> tuple[list[str], None]:
        passage: Passage = row.content
        if self._special.search(passage.text):
            self._report.count("special", row)
        return [passage.before + passage.text + passage.after], None

    def write(self, row: Row, encodings: list[Any], _: None) -> None:
        passage: Passage = row.content
        ids, starts = self._own_tokens(passage, encodings[0])
        if not (passage.before or passage.after or (ids and passage.text.strip())):
            self._report.count("empty", row)
            return
        opening = [] if passage.before or ids[: len(self._opening)] == self._opening else self._opening
        closing = [] if passage.after or ids[-1:] == [self._eos] else [self._eos]
        stream = array("I", opening + ids + closing)
        self._document.update(stream)
        if not passage.after:
            self._writer.add_row(int.from_bytes(self._document.digest()))
            self._document = hashlib.blake2b(digest_size=8)
        at, line, counted = 0, row.line, 0
        while at < len(stream):
            if not self._block:
                if passage.has_lines and ids:
                    offset = max(counted, starts(min(max(at - len(opening), 0), len(ids) - 1)))
                    line, counted = line + passage.text.count("\n", counted, offset), offset
                self._block_start = row, line
            room = self._block_size - len(self._block)
            self._block.extend(stream[at : at + room])
            at += room
            if len(self._block) == self._block_size:
                self._write_block()

    def _own_tokens(self, passage: Passage, encoding: Any) -> tuple[list[int], Any]:
        """The tokens that start within the passage, and a function from one's index to its place there.

        A passage is tokenized with the text around it, so its edges come out as in the whole document.
        """
        origin = len(passage.before)

        def start(index: int) -> int:
            return int(encoding.token_to_chars(index)[0]) - origin

        def token(index: int, edge: int) -> tuple[int, int] | None:
            return (start(index) - edge, ids[index]) if index < len(ids) else None

        ids = encoding.ids
        first = bisect_left(range(len(ids)), 0, key=start) if passage.before else 0
        if passage.before and self._seam and token(first, 0) != self._seam:
            # A run of one character, longer than the context, was split differently: go on from the seam.
            origin, first = -self._seam[0], 0
            encoding = self._backend.encode(
                (passage.text + passage.after)[self._seam[0] :], add_special_tokens=False
            )
            ids = encoding.ids
        last = bisect_left(range(len(ids)), len(passage.text), key=start) if passage.after else len(ids)
        self._seam = token(last, len(passage.text)) if passage.after else None
        return ids[first:last], lambda index: start(first + index)

    def _write_block(self) -> None:
        trained = bytearray(b"\0" + b"\1" * (len(self._block) - 1))
        self._writer.add(*self._block_start, [Tokens(self._block, trained)], digest_of(self._block))
        self._block = array("I")

    def finish(self) -> list[int]:
        if len(self._block) > 1:
            self._write_block()
        elif self._block:
            self._report.note(self._report.name, "the last block would hold EOS alone, so it is left out")
        return [self._eos]
