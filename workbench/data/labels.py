"""Reads the column that says whether a row's completion is good or bad, as people write it.

A `label` column can as well hold a class or a topic, which must not cost a conversation its place in the
data. Unless the objective needs labels, a column is therefore taken only if its first values are verdicts.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from workbench.data.columns import normalized
from workbench.data.rows import BadRow
from workbench.data.turns import as_text
from workbench.objectives import learning_from

# LLaMA-Factory names the column after the objective that reads it.
_TAGS = [f"{spec.name}_tag" for spec in learning_from("feedback")]
USUAL_NAMES = (
    "label", *_TAGS, "thumbs_up", "thumbs", "thumb", "feedback", "vote", "rating", "is_good", "good",
    "is_desirable", "desirable", "liked",
)  # fmt: skip
"""The names that the column is detected by, the likeliest first."""

# Each word for good, with its opposite. The last three rows are how spreadsheets write true and false.
_WORDS = [
    ("true", "false"), ("t", "f"), ("yes", "no"), ("y", "n"), ("good", "bad"), ("up", "down"),
    ("thumbsup", "thumbsdown"), ("thumbup", "thumbdown"), ("upvote", "downvote"), ("👍", "👎"),
    ("like", "dislike"), ("liked", "disliked"), ("desirable", "undesirable"), ("chosen", "rejected"),
    ("accepted", "rejected"), ("helpful", "unhelpful"), ("helpful", "nothelpful"), ("correct", "incorrect"),
    ("positive", "negative"),
    ("wahr", "falsch"),
    ("vrai", "faux"),
    ("verdadero", "falso"),
]  # fmt: skip
_IS_GOOD = {"1": True, "0": False, "-1": False}
_IS_GOOD |= {word: word == good for good, bad in _WORDS for word in (good, bad)}
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?(e[+-]?\d\d?)?")
# What joins words, the colons of :thumbsup:, and an emoji's skin tone or variation selector.
_DECORATION = re.compile(r"[\s_:\U0001f3fb-\U0001f3ff\ufe0f]|(?<=[a-z])-(?=[a-z])")
_LONGEST = 40
_SWITCH_OFF = "If the column does not judge the completions, set data.columns.label: null."


def _spelling(value: Any) -> str:
    """Reduce a value to the form of `_IS_GOOD`: ` Thumbs-Up` becomes `thumbsup`, and `+1.0` becomes `1`."""
    if isinstance(value, dict | list):
        return "?"
    text = "" if value is None else _DECORATION.sub("", str(value)[:_LONGEST].casefold())
    if _NUMBER.fullmatch(text):
        number = float(text.replace(",", "."))
        return str(int(number) if number.is_integer() else number)
    return text


def _holds_verdicts(key: str, rows: Sequence[tuple[dict[str, Any], str]]) -> bool:
    """Tell whether a column judges the completions. `rows` holds each row's fields with its completion."""
    cases = [(word, completion) for fields, completion in rows if (word := _spelling(fields.get(key)))]
    words = {word for word, _ in cases}
    if any(_NUMBER.fullmatch(word) for word in words - _IS_GOOD.keys()):  # stars, or a third class
        return False
    if normalized(key) == "label" and words & {"positive", "negative"}:  # the sentiment of the prompt
        return False
    # A classification data set has the class as a number, and its name as the completion.
    if words <= {"0", "1", "-1"} and len(cases) > len(set(cases)) == len(words):
        return False
    return 2 * sum(word in _IS_GOOD for word, _ in cases) > len(cases)


def detect_column(
    keys: Iterable[str], rows: Sequence[tuple[dict[str, Any], str]], is_needed: bool
) -> str | None:
    """Return which of the unused `keys` holds the labels, judging by the first `rows`.

    If the objective needs labels, a usual name is enough, and each value that is no label is reported later.
    """
    by_name = {normalized(key): key for key in keys}
    named = [by_name[name] for name in USUAL_NAMES if name in by_name]
    fitting = [key for key in named if _holds_verdicts(key, rows)]
    if is_needed:
        fitting += named
    return next(iter(fitting), None)


class LabelReader:
    """Reads the labels of one source."""

    def __init__(self) -> None:
        self._number_for_bad: str | None = None

    def is_good(self, value: Any) -> bool:
        """Return what a label says, or raise `BadRow`."""
        word = _spelling(value)
        if not word:
            raise BadRow("has no label", f"Label it true or false. {_SWITCH_OFF}")
        if word not in _IS_GOOD:
            shown = as_text(value, "the label")[:_LONGEST]
            fix = f"Write true or false, 1 or 0, good or bad, or up or down. {_SWITCH_OFF}"
            raise BadRow(f"has the label {shown!r}, which says neither good nor bad", fix)
        if word in ("0", "-1"):
            self._number_for_bad = self._number_for_bad or word
            if word != self._number_for_bad:
                raise BadRow(
                    f"has the label {word} where earlier rows have {self._number_for_bad}, "
                    "so one of the two may mean that a row was not rated",
                    "Take out the rows that were not rated, and write the bad ones in one way.",
                )
        return _IS_GOOD[word]
