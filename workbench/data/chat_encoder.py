"""Conversations, pairs and prompts as tokens with a loss mask."""

from array import array
from bisect import bisect_left, bisect_right
from typing import Any

from workbench.config.schema import Data
from workbench.data.columns import Kind
from workbench.data.report import Report
from workbench.data.rows import BadRow, Row
from workbench.data.shapes import Chat
from workbench.data.spans import Span, SpanFinder
from workbench.data.store import Tokens, Writer, digest_of
from workbench.data.template import Template

_REASONING = ("reasoning_content", "thinking", "reasoning")


class ChatEncoder:
    def __init__(
        self,
        tokenizer: Any,
        template: Template,
        kind: Kind,
        settings: Data,
        block_size: int,
        report: Report,
        writer: Writer,
    ) -> None:
        self._template, self._finder = template, SpanFinder(template)
        self._kind, self._settings, self._block_size = kind, settings, block_size
        self._report, self._writer = report, writer
        self._special_ids = set(template.token_ids.values())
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
        last = chat.sides[0].messages[-1]
        if len(last) > 2 and any(str(last.get(key, "")).strip() not in rendered[0][0] for key in _REASONING):
            self._report.count("reasoning", row)
        return [text for text, _ in rendered], [spans for _, spans in rendered]

    def write(self, row: Row, encodings: list[Any], spans: list[list[Span]]) -> None:
        sides = [self._masked(*side) for side in zip(encodings, spans, strict=True)]
        digest = digest_of(*(side.ids for side in sides))
        self._writer.add_row(digest)
        if reason := self._fit(row, sides):
            self._report.count(reason, row)
        else:
            self._writer.add(row, row.line, sides, digest, row.content.reference)

    def finish(self) -> list[int]:
        return [self._template.token_ids[token] for token in self._template.stops]

    def _masked(self, encoding: Any, spans: list[Span]) -> Tokens:
        ids = array("I", encoding.ids)
        trained, places, last = bytearray(len(ids)), range(len(ids)), 0
        for start, end, stop in spans:
            # A token that straddles the answer's start is learnt, unless it is a header that swallows spaces.
            first = bisect_right(places, start, last, key=lambda index: encoding.token_to_chars(index)[1])
            last = bisect_left(places, end, first, key=lambda index: encoding.token_to_chars(index)[0])
            if first == last or ids[last - 1] != self._template.token_ids[stop]:
                raise self._template.fault(
                    f"ends the answer with {stop}, which does not become one token here"
                )
            if ids[first] in self._special_ids:
                token = encoding.tokens[first] if encoding.token_to_chars(first)[0] < start else ""
                first += (
                    bool(token.strip()) and encoding.token_to_chars(first)[0] + len(token.strip()) <= start
                )
            trained[first:last] = b"\1" * (last - first)
        if self._settings.train_on_prompt and self._kind == "conversations":
            trained[:last] = b"\1" * last
        trained[:1] = bytes(len(trained[:1]))  # nothing predicts the first token
        return Tokens(ids, trained)

    def _fit(self, row: Row, sides: list[Tokens]) -> str | None:
        """Cut the sides to the block size, or give the reason to drop the row."""
        size = self._block_size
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
