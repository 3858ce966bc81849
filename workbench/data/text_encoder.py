"""Tokenizes plain text: documents are joined with EOS, and the stream is cut into blocks."""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from workbench.config.project import Project
from workbench.data.report import ReadingReport
from workbench.data.rows import Passage, Row
from workbench.data.store import MaskedTokens, StoreWriter, digest_of
from workbench.data.template import special_token_pattern


class TextEncoder:
    """Writes one example for each block, from rows that hold a `Passage`.

    `encoding.Encoder` calls `render` on a row, tokenizes the text, and passes the result to `write`.
    """

    def __init__(
        self,
        tokenizer: Any,
        opening: list[int],
        block_size: int,
        report: ReadingReport,
        writer: StoreWriter,
        project: Project,
    ) -> None:
        """`opening` holds the tokens that start each document."""
        self._backend = tokenizer.backend_tokenizer
        self._opening = opening
        self._eos = tokenizer.eos_token_id
        self._special = special_token_pattern(tokenizer, without=project.settings.data.add_tokens)
        self._eos_text = tokenizer.eos_token if project.corrects_rows else None
        self._block_size = block_size
        self._report = report
        self._writer = writer
        self._block = array("I")
        self._block_origin: tuple[Row, int]  # the row and line of the block's first token
        self._document_hash = hashlib.blake2b(digest_size=8)
        # The token that the next passage should begin with, going by the tokens of the one before it: its
        # offset in that next passage, and its id.
        self._expected_token: tuple[int, int] | None = None

    def render(self, row: Row) -> tuple[list[str], None]:
        """Return the one text to tokenize: the passage, with its context. Plain text has no spans."""
        passage: Passage = row.content
        # A document that ends itself needs no second EOS after its last line break.
        if self._eos_text and not passage.after and passage.text.rstrip().endswith(self._eos_text):
            passage.text = passage.text.rstrip()
        if self._special.search(passage.text):
            self._report.count("special", row)
        return [passage.before + passage.text + passage.after], None

    def write(self, row: Row, encodings: list[Any], _spans: None) -> None:
        """Add a passage's tokens to the stream, and store each block that fills up."""
        passage: Passage = row.content
        ids, offset_of = self._tokens_within(passage, encodings[0])
        starts_document = not passage.before
        ends_document = not passage.after
        if starts_document and ends_document and not (ids and passage.text.strip()):
            self._report.count("empty", row)
            return
        # The text may spell out BOS and EOS itself.
        opening = self._opening if starts_document and ids[: len(self._opening)] != self._opening else []
        closing = [self._eos] if ends_document and ids[-1:] != [self._eos] else []
        stream = array("I", opening + ids + closing)
        self._document_hash.update(stream)
        if ends_document:
            self._writer.add_row(int.from_bytes(self._document_hash.digest()))
            self._document_hash = hashlib.blake2b(digest_size=8)

        position = 0  # in the stream
        line = row.line
        lines_counted_to = 0  # an offset in the passage
        while position < len(stream):
            if not self._block:
                if passage.has_lines and ids:
                    # BOS and EOS are not in the text, so they take the line of the nearest token that is.
                    index = min(max(position - len(opening), 0), len(ids) - 1)
                    offset = max(lines_counted_to, offset_of(index))
                    line += passage.text.count("\n", lines_counted_to, offset)
                    lines_counted_to = offset
                self._block_origin = row, line
            room = self._block_size - len(self._block)
            self._block.extend(stream[position : position + room])
            position += room
            if len(self._block) == self._block_size:
                self._write_block()

    def finish(self) -> list[int]:
        """Store the short last block, and return the ids of the tokens that generation should stop at."""
        if len(self._block) > 1:
            self._write_block()
        elif self._block:
            self._report.note(self._report.name, "the last block would hold EOS alone, so it is left out")
        return [self._eos]

    def _tokens_within(self, passage: Passage, encoding: Any) -> tuple[list[int], Callable[[int], int]]:
        """Return the tokens that start inside the passage, and a function from one's index to its offset.

        `encoding` also covers the text around the passage, so that the passage's edges are tokenized as
        they would be in the whole document.
        """
        ids = encoding.ids
        passage_start = len(passage.before)  # in the text that `encoding` covers

        def offset_of(index: int) -> int:
            return int(encoding.token_to_chars(index)[0]) - passage_start

        first = 0
        if passage.before:
            first = bisect_left(range(len(ids)), 0, key=offset_of)
            first_token = (offset_of(first), ids[first]) if first < len(ids) else None
            if self._expected_token and first_token != self._expected_token:
                # The two passages split the text at their border differently, as happens in a run of one
                # character that is longer than the context. Tokenize again from where the last one stopped,
                # so that no character is lost or doubled.
                resume_at, _ = self._expected_token
                remaining_text = (passage.text + passage.after)[resume_at:]
                encoding = self._backend.encode(remaining_text, add_special_tokens=False)
                ids = encoding.ids
                passage_start = -resume_at
                first = 0

        end = len(ids)
        if passage.after:
            end = bisect_left(range(len(ids)), len(passage.text), key=offset_of)
        self._expected_token = None
        if end < len(ids):
            self._expected_token = offset_of(end) - len(passage.text), ids[end]
        return ids[first:end], lambda index: offset_of(first + index)

    def _write_block(self) -> None:
        loss_mask = bytearray(b"\0" + b"\1" * (len(self._block) - 1))  # nothing predicts the first token
        row, line = self._block_origin
        self._writer.add_example(row, line, [MaskedTokens(self._block, loss_mask)], digest_of(self._block))
        self._block = array("I")
