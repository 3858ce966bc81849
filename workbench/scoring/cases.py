"""What a scorer is given: a row of the data, and a completion of its prompt."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NotRequired, Protocol, TypedDict


class RowValues(TypedDict):
    """What a user's function is told of a row, as the file has it. Older stores have none of it."""

    columns: NotRequired[dict[str, Any]]
    """The row's columns, but for `prompt` and `completion`, and any conversation that is trained on."""
    ground_truth: NotRequired[Any]
    """The reference, if it is not text: a number, a list or an object."""
    is_structured: NotRequired[bool]
    """Whether the row's `reference` is the JSON of that list or object."""
    is_chat: NotRequired[bool]
    """Whether the file gives the prompt as turns, and not as one text."""


class Scorable(Protocol):
    """A row whose completion is scored."""

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The turns of the prompt, without the answer."""

    @property
    def reference(self) -> str | None:
        """The right answer, if the row has one."""

    @property
    def row_values(self) -> RowValues:
        """What a user's function is told of the row."""

    @property
    def file(self) -> str:
        """The data file that holds the row."""

    @property
    def line(self) -> int:
        """The row's line in that file."""


def is_chat(case: Scorable) -> bool:
    """Tell whether a row's prompt is a conversation, and not one text."""
    return case.row_values.get("is_chat", False) or len(case.messages) > 1


class Completed(NamedTuple):
    """A row with one completion."""

    case: Scorable
    text: str
    ids: Sequence[int] = ()
    """The completion's tokens, with the stop token if it reached one."""
    messages: list[dict[str, Any]] | None = None
    """The completion as turns, if it has more than its text: calls of tools, and their results."""

    @property
    def place(self) -> str:
        """The row's file and line."""
        return f"{self.case.file}:{self.case.line}"
