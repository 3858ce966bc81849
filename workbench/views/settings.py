"""Write runs' settings as text by dotted key, and find those in which runs differ."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from workbench.objectives import OBJECTIVES
from workbench.runs.reader import RunReader
from workbench.views.text import number

_ABSENT = "-"


def _flattened(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _flattened(item, f"{key}.{name}" if key else name)
    elif isinstance(value, float):
        yield key, number(value, 12)
    elif isinstance(value, str):
        yield key, value
    else:
        yield key, json.dumps(value, ensure_ascii=False)


def _settings_of(reader: RunReader) -> dict[str, str]:
    # A job holds the section of every objective, but only its own has any effect.
    unused_sections = {spec.section for spec in OBJECTIVES.values()}
    if reader.spec:
        unused_sections.discard(reader.spec.section)
    settings = {key: value for key, value in reader.job.settings.items() if key not in unused_sections}
    if settings.get("dtype") == "auto":
        settings["dtype"] = reader.job.plan["dtype"]
    return dict(_flattened(settings))


def side_by_side(readers: Sequence[RunReader]) -> dict[str, list[str]]:
    """Map every key that any of the runs has to its value in each of them, or `-` where it has none."""
    of_each_run = [_settings_of(reader) for reader in readers]
    keys = dict.fromkeys(key for settings in of_each_run for key in settings)
    return {key: [settings.get(key, _ABSENT) for settings in of_each_run] for key in keys}


def differing(readers: Sequence[RunReader]) -> dict[str, list[str]]:
    """Like `side_by_side`, but with only the keys whose values differ. Those that all runs have are first."""
    found = {key: values for key, values in side_by_side(readers).items() if len(set(values)) > 1}
    return dict(sorted(found.items(), key=lambda item: _ABSENT in item[1]))
