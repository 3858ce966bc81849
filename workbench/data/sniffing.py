"""What a file holds, from its first rows and with no tokenizer, so that `wb init` can suit it."""

import re
from dataclasses import dataclass

from workbench.config.project import Project
from workbench.data.columns import Kind
from workbench.data.encoding import open_reader
from workbench.data.sources import find_source

MOST_EXACT_WORDS = 5
# Alone, or as the last line of a worked solution.
_FINAL_NUMBER = re.compile(r"(^|#### *)[-$]*[\d,]*\.?\d+\Z")


@dataclass(frozen=True)
class Contents:
    kind: Kind
    check: str | None
    """The built-in reward that its reference answers allow."""


def sniff(project: Project, objective: str) -> Contents:
    """As a run with this objective would read it."""
    project = project.changed({"objective": objective})
    reader, _ = open_reader(project, find_source(project, "data.train", str(project.settings.data.train), {}))
    references = [row.content.reference for row in next(reader.batches())] if reader.kind == "prompts" else []
    if not references or None in references:
        return Contents(reader.kind, None)
    if all(_FINAL_NUMBER.search(reference.strip()[-100:]) for reference in references):
        return Contents(reader.kind, "number")
    is_short = all(len(reference.split()) <= MOST_EXACT_WORDS for reference in references)
    return Contents(reader.kind, "exact" if is_short else None)
