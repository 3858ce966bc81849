"""Tells what a data file holds from its first rows, with no tokenizer, so that `wb init` can suit it."""

import re
from dataclasses import dataclass

from workbench.config.project import Project
from workbench.data.encoding import open_reader
from workbench.data.sources import find_source
from workbench.objectives import DataKind

MAX_EXACT_WORDS = 5
"""A model cannot be expected to match a longer reference word for word."""
# A number alone, or after "####" at the end of a worked solution, as in GSM8K.
_FINAL_NUMBER = re.compile(r"(^|#### *)[-$]*[\d,]*\.?\d+\Z")


@dataclass(frozen=True)
class Contents:
    """What the first rows of a data file show."""

    kind: DataKind
    check: str | None
    """For prompts, the built-in reward that their references allow: `number`, `exact` or None."""


def sniff(project: Project, objective: str) -> Contents:
    """Read the start of `data.train` as a run with the objective of this name would."""
    project = project.changed({"objective": objective})
    source = find_source(project, "data.train", str(project.settings.data.train), {})
    reader, _ = open_reader(project, source)
    if reader.label_column:
        return Contents("feedback", None)
    if reader.kind != "prompts":
        return Contents(reader.kind, None)
    references = [row.content.reference for row in next(reader.batches())]
    if not references or None in references:
        return Contents(reader.kind, None)
    if all(_FINAL_NUMBER.search(reference.strip()[-100:]) for reference in references):
        return Contents(reader.kind, "number")
    if all(len(reference.split()) <= MAX_EXACT_WORDS for reference in references):
        return Contents(reader.kind, "exact")
    return Contents(reader.kind, None)
