"""Finds the published model that an export descends from, and its licence, without naming a local path."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub.repocard import metadata_load

from workbench.errors import WorkbenchError
from workbench.inference.export_record import ExportRecord
from workbench.models.adapters import base_of
from workbench.models.hub import HUB_NAME, cached_file, download, split_revision
from workbench.runs.job import Job
from workbench.runs.layout import Run

CARD = "README.md"
_IN_HUB_CACHE = re.compile(r"/models--([\w.-]+)/snapshots/\w+$")
_LICENCE_KEYS = {"license": r"[\w.+-]+", "license_name": r"[\w .+-]+", "license_link": r"https://[^\s<>]+"}
"""The keys of a card's metadata that state the licence, each with the values that are passed on."""


@dataclass(frozen=True)
class Lineage:
    """Where a model comes from."""

    name: str | None
    """The base's name on Hugging Face. None for a local folder."""
    earlier_runs: int
    """How many of wb's runs came between that base and the exported one."""
    licence: dict[str, str]
    """What the base's card says, under the Hub's keys. Empty if it says nothing or cannot be read."""


def _trained_from(model: str) -> str | None:
    """If the model is a run's, return the one that this run began from."""
    folder = Path(model)
    for run in map(Run, folder.parents[:2] if folder.is_absolute() else ()):
        if run.marker.is_file() and run.attempts():
            return Job.read(run.attempts()[-1]).model
    return None


def _hub_name(model: str) -> str | None:
    if cached := _IN_HUB_CACHE.search(model):
        return cached[1].replace("--", "/")
    return model if HUB_NAME.fullmatch(model) and not os.path.exists(model) else None


def _card_metadata(model: str, name: str | None) -> dict[str, Any]:
    # The card may be missing or malformed, or the Hub out of reach. None of that may cost an export.
    with suppress(Exception):
        path: Any = Path(model, CARD)
        if name and not path.is_file():
            path = cached_file(name, CARD) or download(name, CARD)
        return dict(metadata_load(path) or {})
    return {}


def find_lineage(record: ExportRecord) -> Lineage:
    """Follow the run's base back through adapters and earlier runs."""
    source = record.source
    models = [record.base or (source.job.model if source.job else source.model)]
    earlier_runs = 0
    with suppress(WorkbenchError):  # an earlier model may be gone
        while True:
            started_from = _trained_from(models[-1])
            earlier = started_from or base_of(models[-1])
            if earlier in models:
                break
            models.append(earlier)
            earlier_runs += started_from is not None

    name = _hub_name(models[-1])
    stated = _card_metadata(models[-1], name)
    licence = {
        key: stated[key]
        for key, pattern in _LICENCE_KEYS.items()
        if isinstance(stated.get(key), str) and re.fullmatch(pattern, stated[key])
    }
    return Lineage(name and split_revision(name)[0], earlier_runs, licence)
