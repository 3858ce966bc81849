"""The one error that users see."""

from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches


class WorkbenchError(Exception):
    """Bad input, printed without a traceback: where it is, what is wrong and how to fix it."""

    def __init__(self, message: str, *, where: object = "", fix: str = "", exit_code: int = 2) -> None:
        self.message = message
        self.where = str(where)
        self.fix = fix
        self.exit_code = exit_code
        super().__init__(f"{self.where}: {message}" if self.where else message)


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is most likely a misspelling of."""
    word, by_lower_case = word[:200].lower(), {choice.lower(): choice for choice in choices}

    def likeness(match: str) -> tuple[float, bool]:
        # The first letter breaks a tie: bfp16 is as near to fp16 as to bf16.
        return SequenceMatcher(None, match, word).ratio(), match[:1] == word[:1]

    matches = get_close_matches(word, by_lower_case)
    return by_lower_case[max(matches, key=likeness)] if matches else None
