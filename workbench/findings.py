"""Something worth telling the user that does not stop the command."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    level: Literal["error", "warning", "note"]
    where: str
    message: str
