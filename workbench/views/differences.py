"""Find the words in which two texts differ, and mark them so that they show with or without colour."""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import accumulate

from rich.text import Text

from workbench.views.text import printable

OPEN, CLOSE = "⟦", "⟧"
"""The brackets around a difference. Those of `git diff --word-diff` would be lost among JSON's own."""
MAX_WORDS = 1000
"""How many words are matched, from the first difference on. Matching takes more than linear time."""
MIN_SHARED_CHARACTERS = 3
"""A shorter match between two differences is taken for chance, and joins them."""

# A word takes the space before it, or else the spaces would match everywhere. Chinese and Japanese have no
# spaces, so each of their characters is a word. Accents and Indic vowel signs stay with their letters.
_WORD = re.compile(r" ?(?:[^\W\u2e80-\u9fff]|[\u0300-\u036f\u0900-\u0dff])+| ?\S|\s")

Span = tuple[int, int]
"""The start and the end of a stretch of a text, in characters."""


def shared_start(first: Sequence[str], second: Sequence[str]) -> int:
    """Return how many characters, or words, the two have in common at their start."""
    unequal = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(unequal, min(len(first), len(second)))


def _changes(first: list[str], second: list[str]) -> Iterator[tuple[int, int, int, int]]:
    """Yield the start and end in `first`, and then in `second`, of each stretch of words that differs."""
    start = shared_start(first, second)
    shared_end = shared_start(first[start:][::-1], second[start:][::-1])
    first_end, second_end = len(first) - shared_end, len(second) - shared_end
    first_limit, second_limit = min(first_end, start + MAX_WORDS), min(second_end, start + MAX_WORDS)
    matcher = SequenceMatcher(None, first[start:first_limit], second[start:second_limit])
    for tag, a, b, c, d in matcher.get_opcodes():
        if tag != "equal":
            yield start + a, start + b, start + c, start + d
    if (first_limit, second_limit) != (first_end, second_end):
        yield first_limit, first_end, second_limit, second_end


def differences(first: str, second: str) -> tuple[list[Span], list[Span]]:
    """Return the stretches of each text that the other lacks. Without them, the two texts are equal."""
    first_words, second_words = _WORD.findall(first), _WORD.findall(second)
    first_offsets = list(accumulate(map(len, first_words), initial=0))
    second_offsets = list(accumulate(map(len, second_words), initial=0))
    in_first: list[Span] = []
    in_second: list[Span] = []
    for a, b, c, d in _changes(first_words, second_words):
        a, b, c, d = first_offsets[a], first_offsets[b], second_offsets[c], second_offsets[d]
        if in_first and len(first[in_first[-1][1] : a].strip()) < MIN_SHARED_CHARACTERS:
            a, c = in_first.pop()[0], in_second.pop()[0]
        elif first[a:b].startswith(" ") and second[c:d].startswith(" "):
            a, c = a + 1, c + 1
        in_first.append((a, b))
        in_second.append((c, d))
    return [(a, b) for a, b in in_first if a < b], [(c, d) for c, d in in_second if c < d]


def marked(
    text: str, spans: list[Span], style: str, part: Span | None = None, one_line: bool = False
) -> Text:
    """Write `text`, or only a `part` of it, with each of `spans` in brackets and in `style`."""
    start, end = part or (0, len(text))

    def piece(first: int, last: int, is_marked: bool = False) -> str:
        shown = printable(text[max(first, start) : min(last, end)])
        if is_marked:  # a line break or a tab may be all the difference
            shown = shown.replace("\t", "→").replace("\n", "\n" if one_line else "↵\n")
        return shown.replace("\n", "↵").replace("\t", " ") if one_line else shown

    result = Text("…" if start else "")
    done = start
    for first, last in spans:
        if last > start and first < end:
            result.append(piece(done, first))
            result.append(OPEN + piece(first, last, is_marked=True) + CLOSE, style)
            done = last
    result.append(piece(done, end))
    if end < len(text):
        result.append("…")
    return result
