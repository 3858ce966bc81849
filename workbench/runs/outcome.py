"""How an attempt ended."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from workbench.files import write_text
from workbench.runs.layout import read_json


@dataclass(frozen=True)
class Outcome:
    status: str
    error: str | None = None
    fix: str | None = None

    @property
    def explanation(self) -> str | None:
        return f"{self.error}. {self.fix}" if self.fix else self.error

    def write(self, path: Path) -> None:
        write_text(path, json.dumps(asdict(self)))

    @classmethod
    def read(cls, path: Path) -> "Outcome | None":
        return read_json(path, lambda content: cls(**content)) if path.exists() else None
