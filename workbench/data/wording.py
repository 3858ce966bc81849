"""Reduces a row to numbers for its words, its prompt and its answer, which its store keeps for `likeness`."""

import re
from array import array
from typing import Any, NamedTuple
from zlib import crc32

from workbench.data.rows import Passage
from workbench.data.shapes import Chat
from workbench.data.store import digest_of
from workbench.data.token_encoder import Tokens
from workbench.data.turns import Message
from workbench.objectives import DataKind

MAX_CHARACTERS = 8_000
"""Of a longer row, the words at its start and at its end are kept."""

# Chinese, Japanese and Thai put no spaces between words, so each of their characters counts as one.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_ASCII_LETTERS = bytes(
    ord(character.lower() if _WORD.match(character) else " ") for character in map(chr, range(256))
)


class Wording(NamedTuple):
    """What a row says. Two rows contradict each other if they have one `question` and two answers."""

    words: "array[int]"
    question: int = 0
    """A digest, or 0 for a row that has no answer."""
    answer: int = 0


def wording_of(content: Passage | Chat | Tokens, kind: DataKind) -> Wording | None:
    """Describe a row by its turns but the system prompt, or a document by its first passage."""
    if isinstance(content, Passage):
        return None if content.before else Wording(_words(content.text))
    if isinstance(content, Tokens):  # its tokens stand for words
        return Wording(array("I", content.ids[:MAX_CHARACTERS]))
    messages = content.sides[0].messages
    texts = [_text(message) for message in messages]
    words = _words(
        " ".join(text for text, turn in zip(texts, messages, strict=True) if turn["role"] != "system")
    )
    question: list[Any]
    if len(content.sides) == 2:  # one prompt may well have many pairs, but none in both orders
        rejected = [_text(message) for message in content.sides[1].messages]
        question, answer = sorted([texts, rejected]), "\0".join(texts)
    elif kind == "feedback":  # and many completions, but each one label
        question, answer = texts, str(content.is_good)
    elif content.sides[0].trained_turns:
        last = content.sides[0].trained_turns[-1]
        question, answer = texts[:last], texts[last]
    elif content.reference is not None:
        question, answer = texts, content.reference.strip()
    else:
        return Wording(words)
    context = [content.tools, content.template_kwargs] if content.tools or content.template_kwargs else ""
    return Wording(words, _digest("\0".join(map(str, [context, *question]))), _digest(answer))


def _digest(text: str) -> int:
    return digest_of(text.encode(errors="replace"))


def _text(message: Message) -> str:
    if "tool_calls" in message:
        return f"{message['content']} {[call['function'] for call in message['tool_calls']]}"
    return str(message["content"].strip())


def _words(text: str) -> "array[int]":
    if len(text) > MAX_CHARACTERS:
        text = f"{text[: MAX_CHARACTERS // 2]} {text[-MAX_CHARACTERS // 2 :]}"
    if text.isascii():  # this gives the same words several times as fast
        return array("I", map(crc32, text.encode().translate(_ASCII_LETTERS).split()))
    return array("I", map(crc32, map(str.encode, _WORD.findall(text.casefold()))))
