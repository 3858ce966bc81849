"""What wb has to say about a project, file or model, as data: errors, warnings and notes.

Code decides by a finding's `level`, `code` and place. The message is for people and may be reworded freely.
"""

from dataclasses import dataclass
from typing import Any, Literal

Level = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Place:
    """Where something is written. It prints as `wb.yaml:12: train.lr` or `--set: train.lr`."""

    key: str = ""
    """A setting's dotted key, a module or a path."""
    file: str = ""
    """The file, or the command-line flag, that gave the key its value."""
    line: int | None = None

    @property
    def is_flag(self) -> bool:
        """Whether the value was typed on the command line."""
        return self.file.startswith("--")

    def __bool__(self) -> bool:
        return bool(self.key or self.file)

    def __str__(self) -> str:
        source = self.file
        if self.file and self.line:
            source = f"{self.file}:{self.line}"
        return ": ".join(part for part in (source, self.key) if part)


@dataclass(frozen=True)
class Finding:
    """One error, warning or note, with its place and how to fix it."""

    level: Level
    where: str
    """A setting's dotted key, a module or a path."""
    message: str
    fix: str = ""
    file: str = ""
    """The file, or the command-line flag, that gave the key its value."""
    line: int | None = None
    code: str = ""
    """Names the kind of finding, where other code has to recognise it. It is not part of the JSON output."""

    @classmethod
    def at(cls, level: Level, place: Place, message: str, fix: str = "", code: str = "") -> "Finding":
        """Make a finding about a setting, whose place comes from `Project.where`."""
        return cls(level, place.key, message, fix, place.file, place.line, code)

    @property
    def place(self) -> Place:
        """The key, file and line together."""
        return Place(self.where, self.file, self.line)


def without_code(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """The `dict_factory` for `dataclasses.asdict` that turns findings into their documented JSON."""
    return {name: value for name, value in fields if name != "code"}
