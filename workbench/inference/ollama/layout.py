"""Finds the text that a chat template writes around each message, by rendering probe conversations.

Ollama does not run Jinja. A layout holds what its own templates can write instead: fixed text between the
messages, which may be trimmed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workbench.data.turns import Message

Render = Callable[[list[Message]], str | None]
"""Returns the prompt that the chat template makes of a conversation, or None if the template refuses it."""

SYSTEM = "ProbeSystem7f3"
"""Stands for the system prompt in a layout's text."""
WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))
"""What Jinja's `trim` removes. U+3000 is the last of them."""
_TURNS = [f"Probe{letter}7f3" for letter in "ABCDE"]


def conversation(system: str | None, texts: Sequence[str]) -> list[Message]:
    """Make a conversation in which the user and the assistant say `texts` in turn."""
    opening = [] if system is None else [{"role": "system", "content": system}]
    roles = ("user", "assistant")
    return opening + [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]


@dataclass(frozen=True)
class Trim:
    """The characters that a template removes from each end of a message."""

    start: str = ""
    end: str = ""

    def apply(self, text: str) -> str:
        """Return the text as the template writes it."""
        return text.lstrip(self.start).rstrip(self.end)


@dataclass(frozen=True)
class Layout:
    """The text before each kind of message. Any of it may hold `SYSTEM`: templates differ on its place."""

    before_only_question: str
    before_first_question: str
    before_answer: str
    before_question: str
    before_last_question: str
    closing: str
    """What follows the last question, and begins the assistant's turn."""
    trims: dict[str, Trim]
    """By role."""

    def _before(self, index: int, count: int) -> str:
        if index == 0:
            return self.before_only_question if count == 1 else self.before_first_question
        if index % 2:
            return self.before_answer
        return self.before_last_question if index == count - 1 else self.before_question

    def render(self, system: str | None, texts: Sequence[str]) -> str:
        """Return the prompt for `conversation(system, texts)`, as the Go template of this layout does."""
        written_system = self.trims["system"].apply(system or "")
        prompt = ""
        for index, message in enumerate(conversation(None, texts)):
            prompt += self._before(index, len(texts)).replace(SYSTEM, written_system)
            prompt += self.trims[message["role"]].apply(message["content"])
        return prompt + self.closing.replace(SYSTEM, written_system)


def _text_around(render: Render, system: str | None, texts: Sequence[str]) -> list[str] | None:
    """Return what is written before each text and after the last, if each is written once, in order."""
    rest = render(conversation(system, texts))
    if rest is None or any(rest.count(text) != 1 for text in texts):
        return None
    around = []
    for text in texts:
        before, found, rest = rest.partition(text)
        if not found:
            return None
        around.append(before)
    return [*around, rest]


def _find_trim(render: Render, messages: list[Message], index: int) -> Trim:
    """Pad one message at each end in turn, and see which padding leaves the prompt as it was."""
    unpadded, message = render(messages), messages[index]

    def vanishes(start: str, end: str) -> bool:
        padded = message | {"content": start + message["content"] + end}
        return render([*messages[:index], padded, *messages[index + 1 :]]) == unpadded

    paddings = (WHITESPACE, "\n")
    return Trim(
        start=next((padding for padding in paddings if vanishes(padding, "")), ""),
        end=next((padding for padding in paddings if vanishes("", padding)), ""),
    )


def find_layout(render: Render, system: str | None) -> Layout | None:
    """Return the layout of conversations with this system prompt, or with any one if it is `SYSTEM`.

    Return None if the template refuses a single question, or does not write it as it is.
    """
    short = _text_around(render, system, _TURNS[:1])
    if short is None:
        return None
    opening, closing = short
    long = _text_around(render, system, _TURNS)
    if long:
        first, answer, question, _, last, _ = long
    else:  # it takes one question only, so that is repeated
        first, answer, question, last = opening, closing, opening, opening

    messages = conversation(system, _TURNS if long else _TURNS[:1])
    trims = {
        "system": _find_trim(render, messages, 0) if system == SYSTEM else Trim(),
        "user": _find_trim(render, messages, len(messages) - 1),
        "assistant": _find_trim(render, messages, len(messages) - 2) if long else Trim(),
    }
    return Layout(opening, first, answer, question, last, closing, trims)
