"""Conversations, pairs and prompts as tokens with a loss mask."""

from array import array
from bisect import bisect_left
from typing import Any

from workbench.config.schema import Data
from workbench.data.columns import Kind
from workbench.data.report import ReadingReport
from workbench.data.rows import BadRow, Row
from workbench.data.shapes import Chat
from workbench.data.spans import Span, SpanFinder
from workbench.data.store import StoreWriter, Tokens, digest_of
from workbench.data.template import Template
from workbench.data.turns import REASONING_KEYS, Message


class ChatEncoder:
    def __init__(
        self,
        tokenizer: Any,
        template: Template,
        kind: Kind,
        settings: Data,
        block_size: int,
        report: ReadingReport,
        writer: StoreWriter,
    ) -> None:
        self._template, self._finder = template, SpanFinder(template)
        self._kind, self._settings, self._block_size = kind, settings, block_size
        self._report, self._writer = report, writer
        self._added_lengths = {index: len(token) for token, index in template.token_ids.items()}
        self._escapes_special_tokens = getattr(tokenizer, "sanitize_control_tokens", False)

    def render(self, row: Row) -> tuple[list[str], list[list[Span]]]:
        """The texts to tokenize, and the answers' places in each."""
        chat: Chat = row.content
        rendered = [self._finder.render(side, chat.tools, self._kind == "prompts") for side in chat.sides]
        messages = [message for side in chat.sides for message in side.messages]
        if any(self._template.special.search(message["content"]) for message in messages):
            if self._escapes_special_tokens:
                raise BadRow(
                    "spells out a special token, which this model's tokenizer does not allow in a turn"
                )
            self._report.count("special", row)
        if any(message["role"] == "user" and not message["content"].strip() for message in messages):
            self._report.count("blank_turn", row)
        if any(thought not in rendered[0][0] for thought in _reasoning(chat.sides[0].messages[-1])):
            self._report.count("reasoning", row)
        return [text for text, _ in rendered], [spans for _, spans in rendered]

    def write(self, row: Row, encodings: list[Any], spans: list[list[Span]]) -> None:
        sides = [self._masked(row, *side) for side in zip(encodings, spans, strict=True)]
        digest = digest_of(*(side.ids for side in sides))
        self._writer.add_row(digest)
        if reason := self._fit(row, sides):
            self._report.count(reason, row)
        elif self._kind == "prompts":
            chat: Chat = row.content
            prompt = {"reference": chat.reference, "messages": chat.sides[0].messages, "tools": chat.tools}
            self._writer.add(row, row.line, sides, digest, prompt)
        else:
            self._writer.add(row, row.line, sides, digest)

    def finish(self) -> list[int]:
        return [self._template.token_ids[token] for token in self._template.stops]

    def _masked(self, row: Row, encoding: Any, spans: list[Span]) -> Tokens:
        ids, extent = array("I", encoding.ids), encoding.token_to_chars
        trained, indices, last = bytearray(len(ids)), range(len(ids)), 0
        for start, end, stop in spans:
            # Tokens compare as their (start, end) in the text.
            first = bisect_left(indices, (start,), last, key=extent)
            while first > last and self._straddles(ids[first - 1], extent(first - 1), start):
                first -= 1
                self._report.count("merged", row)
            last = bisect_left(indices, (end,), first, key=extent)
            if first == last or ids[last - 1] != self._template.token_ids[stop]:
                raise self._template.fault(f"ends the answer with {stop}, which is not one token here")
            trained[first:last] = b"\1" * (last - first)
        if self._settings.train_on_prompt and self._kind == "conversations":
            trained[:] = b"\1" * len(ids)
        trained[:1] = bytes(len(trained[:1]))  # nothing predicts the first token
        return Tokens(ids, trained)

    def _straddles(self, token: int, extent: tuple[int, int], start: int) -> bool:
        """Whether a token holds the answer's first characters, and is no header that swallows white space."""
        return extent[1] > start and extent[0] + self._added_lengths.get(token, extent[1]) > start

    def _fit(self, row: Row, sides: list[Tokens]) -> str | None:
        """Cut the sides to the block size, or give the reason to drop the row."""
        size = self._block_size - (self._kind == "prompts")  # an answer needs room
        if self._kind != "prompts" and not all(1 in side.trained for side in sides):
            return "empty"
        is_tie = len(sides) == 2 and sides[0].ids == sides[1].ids
        if any(len(side.ids) > size for side in sides):
            if self._kind == "prompts" or self._settings.too_long == "drop":
                return "too_long"
            for side in sides:
                side.cut = max(0, len(side.ids) - size)
                del side.ids[size:], side.trained[size:]
            if not all(1 in side.trained for side in sides) or (
                len(sides) == 2 and sides[0].ids == sides[1].ids
            ):
                return "nothing_left"
            self._report.count("truncated", row)
        if is_tie:
            self._report.count("same_pair", row)
        return None


def _reasoning(message: Message) -> list[str]:
    thought, closed, _ = message["content"].partition("</think>")
    thoughts = [thought.rpartition("<think>")[2]] if closed else []
    thoughts += [str(message[key]) for key in REASONING_KEYS if key in message]
    return [thought.strip() for thought in thoughts]
