"""Something worth telling the user that does not stop the command."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    level: Level
    where: str
    """A key, a module or a path."""
    message: str
    fix: str = ""
    file: str = ""
    """The file, or the flag, that gave the key its value."""
    line: int | None = None

    @property
    def place(self) -> str:
        """As in `ds.json:12: fp16.enabled`."""
        source = f"{self.file}:{self.line}" if self.file and self.line else self.file
        return ": ".join(filter(None, [source, self.where]))
