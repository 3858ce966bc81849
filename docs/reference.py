"""Regenerates the table of keys in settings.md from the schema."""

import json
from pathlib import Path

from workbench.config.explain import leaf_keys
from workbench.config.project import Project
from workbench.config.schema import Settings

HEADER = "| key | default | meaning |\n|---|---|---|\n"


def row(key: str) -> str:
    section, _, name = key.rpartition(".")
    model = type(getattr(Settings(), section)) if section else Settings
    default = json.dumps(Project(Path()).value(key)).strip('"')
    return f"| `{key}` | `{default}` | {model.model_fields[name].description} |\n"


def regenerated(text: str) -> str:
    before, _, rest = text.partition(HEADER)
    return before + HEADER + "".join(map(row, leaf_keys())) + rest[rest.index("\n## ") :]


if __name__ == "__main__":
    page = Path(__file__).with_name("settings.md")
    page.write_text(regenerated(page.read_text()))
