"""The one error that users see."""

from collections.abc import Iterable
from difflib import get_close_matches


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
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(word[:200].lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None
