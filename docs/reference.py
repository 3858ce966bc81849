"""Regenerates the table of keys in settings.md from the schema. Run it as `python docs/reference.py`."""

import json
from pathlib import Path

from workbench.config.explain import leaf_keys
from workbench.config.project import Project
from workbench.config.schema import Settings

HEADER = "| key | default | meaning |\n|---|---|---|\n"


def row(key: str) -> str:
    """Format one setting's row. Its meaning is the docstring of its field."""
    section, _, name = key.rpartition(".")
    section_type = type(getattr(Settings(), section)) if section else Settings
    default = json.dumps(Project(Path()).value(key)).strip('"')
    meaning = " ".join(str(section_type.model_fields[name].description).split())
    return f"| `{key}` | `{default}` | {meaning} |\n"


def regenerated(text: str) -> str:
    """Return the page with new rows in place of all between the table's header and the next heading."""
    before, _, rest = text.partition(HEADER)
    after = rest[rest.index("\n## ") :]
    return before + HEADER + "".join(map(row, leaf_keys())) + after


if __name__ == "__main__":
    page = Path(__file__).with_name("settings.md")
    page.write_text(regenerated(page.read_text()))
