"""Turns conversations, preference pairs and prompts into tokens with a loss mask."""

from array import array
from bisect import bisect_left
from typing import Any

from workbench.config.schema import Data
from workbench.data.report import ReadingReport
from workbench.data.rows import BadRow, Row
from workbench.data.shapes import Chat
from workbench.data.spans import CompletionSpan, SpanFinder
from workbench.data.store import MaskedTokens, StoreWriter, digest_of
from workbench.data.template import Template
from workbench.data.turns import REASONING_KEYS, Message
from workbench.objectives import DataKind


class ChatEncoder:
    """Writes one example for each row that holds a `Chat`.

    `encoding.Encoder` calls `render` on a row, tokenizes the texts, and passes the result to `write`.
    """

    def __init__(
        self,
        tokenizer: Any,
        template: Template,
        kind: DataKind,
        settings: Data,
        block_size: int,
        report: ReadingReport,
        writer: StoreWriter,
    ) -> None:
        self._template = template
        self._finder = SpanFinder(template)
        self._kind = kind
        self._settings = settings
        self._block_size = block_size
        self._report = report
        self._writer = writer
        self._added_token_lengths = {token_id: len(token) for token, token_id in template.token_ids.items()}
        # Such a tokenizer would escape a special token in a turn, where its backend, used here, would not.
        self._escapes_special_tokens = getattr(tokenizer, "sanitize_control_tokens", False)

    def render(self, row: Row) -> tuple[list[str], list[list[CompletionSpan]]]:
        """Return the text of each side of a row, and the spans of the completions in each text."""
        chat: Chat = row.content
        texts, spans = [], []
        for side in chat.sides:
            text, side_spans = self._finder.render(
                side, chat.tools, add_generation_prompt=self._kind == "prompts"
            )
            texts.append(text)
            spans.append(side_spans)

        messages = [message for side in chat.sides for message in side.messages]
        if any(self._template.special.search(message["content"]) for message in messages):
            if self._escapes_special_tokens:
                raise BadRow(
                    "spells out a special token, which this model's tokenizer does not allow in a turn"
                )
            self._report.count("special", row)
        if any(message["role"] == "user" and not message["content"].strip() for message in messages):
            self._report.count("blank_turn", row)
        if any(reasoning not in texts[0] for reasoning in _reasoning_in(chat.sides[0].messages[-1])):
            self._report.count("reasoning", row)
        return texts, spans

    def write(self, row: Row, encodings: list[Any], spans: list[list[CompletionSpan]]) -> None:
        """Mask and store a row, given a `tokenizers.Encoding` for each text from `render`; or drop it."""
        sides = [
            self._mask(row, encoding, side_spans)
            for encoding, side_spans in zip(encodings, spans, strict=True)
        ]
        digest = digest_of(*(side.ids for side in sides))  # before truncation, to count true duplicates
        self._writer.add_row(digest)
        if reason_to_drop := self._fit_block(row, sides):
            self._report.count(reason_to_drop, row)
        elif self._kind == "prompts":
            chat: Chat = row.content
            prompt = {"reference": chat.reference, "messages": chat.sides[0].messages, "tools": chat.tools}
            self._writer.add_example(row, row.line, sides, digest, prompt)
        else:
            self._writer.add_example(row, row.line, sides, digest)

    def finish(self) -> list[int]:
        """Return the ids of the tokens that generation should stop at."""
        return [self._template.token_ids[token] for token in self._template.stops]

    def _mask(self, row: Row, encoding: Any, spans: list[CompletionSpan]) -> MaskedTokens:
        """Turn spans of characters into a loss mask over tokens."""
        ids = array("I", encoding.ids)
        mask = bytearray(len(ids))
        offsets_of = encoding.token_to_chars  # from a token's index to its (start, end) in the text
        indices = range(len(ids))
        previous_end = 0
        for span in spans:
            # Each search finds the first token that starts at or after a character.
            first = bisect_left(indices, (span.start,), previous_end, key=offsets_of)
            while first > previous_end and self._straddles(ids[first - 1], offsets_of(first - 1), span.start):
                first -= 1
                self._report.count("merged", row)
            end = bisect_left(indices, (span.end,), first, key=offsets_of)
            if first == end or ids[end - 1] != self._template.token_ids[span.stop]:
                raise self._template.error(f"ends the answer with {span.stop}, which is not one token here")
            mask[first:end] = b"\1" * (end - first)
            previous_end = end
        if self._settings.train_on_prompt and self._kind == "conversations":
            mask[:] = b"\1" * len(ids)
        if mask:
            mask[0] = 0  # nothing predicts the first token
        return MaskedTokens(ids, mask)

    def _straddles(self, token_id: int, offsets: tuple[int, int], completion_start: int) -> bool:
        """Tell whether a token that starts in the header also holds the completion's first characters."""
        start, end = offsets
        # An added token may swallow the white space after it. Only its own text counts.
        if token_id in self._added_token_lengths:
            end = min(end, start + self._added_token_lengths[token_id])
        return end > completion_start

    def _fit_block(self, row: Row, sides: list[MaskedTokens]) -> str | None:
        """Truncate the sides to the block size. To drop the row, return a key of `report.WARNINGS`."""
        if self._kind == "prompts":  # never truncated, and must leave room for at least one sampled token
            return "too_long" if len(sides[0].ids) >= self._block_size else None
        if not _all_have_loss(sides):
            return "empty"
        if any(len(side.ids) > self._block_size for side in sides):
            if self._settings.too_long == "drop":
                return "too_long"
            for side in sides:
                side.truncate(self._block_size)
            if not _all_have_loss(sides) or _is_pair_of_equals(sides):
                return "nothing_left"
            self._report.count("truncated", row)
        elif _is_pair_of_equals(sides):
            self._report.count("same_pair", row)
        return None


def _all_have_loss(sides: list[MaskedTokens]) -> bool:
    return all(1 in side.loss_mask for side in sides)


def _is_pair_of_equals(sides: list[MaskedTokens]) -> bool:
    return len(sides) == 2 and sides[0].ids == sides[1].ids


def _reasoning_in(message: Message) -> list[str]:
    """List a turn's reasoning, from a think block in its content and from keys such as `thinking`."""
    texts = [str(message[key]) for key in REASONING_KEYS if key in message]
    before_closing_tag, closing_tag, _ = message["content"].partition("</think>")
    if closing_tag:
        texts.append(before_closing_tag.rpartition("<think>")[2])
    return [text.strip() for text in texts]
