"""Runs' settings by dotted key."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from workbench.runs.job import Job
from workbench.views.text import number

_OWN_SECTIONS = ("dpo", "ppo", "grpo")


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _flat(item, f"{key}.{name}" if key else name)
    elif isinstance(value, float):
        yield key, number(value, 12)
    else:
        yield key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def of_job(job: Job) -> dict[str, str]:
    """Without the sections of the other objectives, which change nothing."""
    unused = set(_OWN_SECTIONS) - {job.settings["objective"]}
    settings = {key: value for key, value in job.settings.items() if key not in unused}
    if settings.get("dtype") == "auto":
        settings["dtype"] = job.plan["dtype"]
    return dict(_flat(settings))


def side_by_side(jobs: Sequence[Job]) -> dict[str, list[str]]:
    each = [of_job(job) for job in jobs]
    return {key: [settings.get(key, "-") for settings in each] for settings in each for key in settings}


def differing(jobs: Sequence[Job]) -> dict[str, list[str]]:
    """The keys that every run has come first."""
    found = {key: values for key, values in side_by_side(jobs).items() if len(set(values)) > 1}
    return dict(sorted(found.items(), key=lambda item: "-" in item[1]))
