"""All that a worker needs to know, fixed when an attempt is launched."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from workbench.files import write_text
from workbench.runs.layout import Attempt, read_json


@dataclass(frozen=True)
class Job:
    settings: dict[str, Any]
    """wb.yaml with the command line applied and every default filled in."""
    plan: dict[str, Any]
    model: str
    data: dict[str, Any]
    steps: int
    notes: list[str]

    def write(self, attempt: Attempt) -> None:
        write_text(attempt.job, json.dumps(asdict(self), indent=2))

    @classmethod
    def read(cls, attempt: Attempt) -> "Job":
        return read_json(attempt.job, lambda content: cls(**content))
