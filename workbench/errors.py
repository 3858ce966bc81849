"""The one kind of error that users see, and spelling suggestions for it."""

from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher, get_close_matches

from workbench.findings import Finding, Place


class WorkbenchError(Exception):
    """Bad input, printed without a traceback: where it is, what is wrong and how to fix it.

    Code that has to tell errors apart looks at `findings`, never at the text.
    """

    def __init__(
        self,
        message: str,
        *,
        where: object = "",
        fix: str = "",
        exit_code: int = 2,
        code: str = "",
        findings: Sequence[Finding] = (),
    ) -> None:
        """`where` is a `Place`, or anything that prints as one, such as a path.

        An error that sums up several problems passes them as `findings`.
        """
        self.message = message
        self.place = where if isinstance(where, Place) else Place(str(where))
        self.where = str(where)
        self.fix = fix
        self.exit_code = exit_code
        self.findings = list(findings) or [Finding.at("error", self.place, message, fix, code)]
        super().__init__(f"{self.where}: {message}" if self.where else message)

    @classmethod
    def of(cls, finding: Finding) -> "WorkbenchError":
        """Make the error that reports one finding."""
        return cls(finding.message, where=finding.place, fix=finding.fix, code=finding.code)


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is most likely a misspelling of."""
    word, by_lower_case = word[:200].lower(), {choice.lower(): choice for choice in choices}

    def likeness(match: str) -> tuple[float, bool]:
        # The first letter breaks a tie: bfp16 is as near to fp16 as to bf16.
        return SequenceMatcher(None, match, word).ratio(), match[:1] == word[:1]

    matches = get_close_matches(word, by_lower_case)
    return by_lower_case[max(matches, key=likeness)] if matches else None
