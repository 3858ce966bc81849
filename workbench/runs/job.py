"""All that a worker needs to know, fixed when an attempt is launched."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from workbench.files import write_text
from workbench.runs.layout import Attempt, read_json


@dataclass(frozen=True)
class Job:
    settings: dict[str, Any]
    """wb.yaml with the command line applied and every default filled in."""
    plan: dict[str, Any]
    model: str
    """A Hugging Face name or a folder."""
    data: dict[str, Any]
    steps: int
    notes: list[str]
    model_digest: str = ""
    """Of its config.json. Its weights are replaced by a checkpoint's."""
    refusals: dict[str, str] = field(default_factory=dict)
    """The requests that it cannot serve, each with the reason."""
    project: str = ""
    """The project's folder at the time."""
    file_settings: dict[str, Any] = field(default_factory=dict)
    """wb.yaml alone, so that a resume can tell what was edited since."""
    environment: dict[str, Any] = field(default_factory=dict)
    cluster: dict[str, Any] = field(default_factory=dict)
    start_step: int = 0
    """The checkpoint that it starts from."""
    extras: dict[str, Any] = field(default_factory=dict)
    """`reward_model`, `reward_class`, `stop_token_ids`, the `pretrain` manifest, and digests of the `frozen`
    weights and of the `files` that every start reads."""

    @property
    def nodes(self) -> int:
        return self.cluster.get("nodes", 1)

    def write(self, attempt: Attempt) -> None:
        write_text(attempt.job, json.dumps(asdict(self), indent=2))

    @classmethod
    def read(cls, attempt: Attempt) -> "Job":
        return read_json(attempt.job, lambda content: cls(**content))
