"""Find the settings in which runs differ."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from workbench.objectives import OBJECTIVES
from workbench.runs.job import Job

_OBJECTIVE_SECTIONS = {spec.section for spec in OBJECTIVES.values() if spec.section}


@dataclass(frozen=True)
class SettingDifferences:
    """The settings that are not the same in all of some runs, by their dotted keys."""

    usual: dict[str, Any]
    """The values that more than half of the runs have, among the runs to which the setting applies."""
    own: list[dict[str, Any]]
    """For each run, its values that are not the usual ones."""


def leaves(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of nested settings that is no mapping, with its dotted key."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _unused_sections(job: Job) -> set[str]:
    """Return the sections that have no effect on the run: other objectives', and the pipeline's stages."""
    spec = OBJECTIVES.get(job.settings["objective"])
    return {"stages"} | (_OBJECTIVE_SECTIONS - {spec.section if spec else None})


def settings_in_effect(job: Job) -> dict[str, Any]:
    """Return the settings that a run trains with, by dotted key, with the dtype that `auto` came to."""
    unused = _unused_sections(job)
    settings = dict(leaves({key: value for key, value in job.settings.items() if key not in unused}))
    if dtype := job.plan.get("dtype"):
        settings["dtype"] = dtype
    return settings


@cache
def _defaults() -> dict[str, Any]:
    from workbench.config.schema import Settings  # it is slow to import, and seldom needed

    return dict(leaves(Settings(model="tiny").model_dump()))


def setting_differences(jobs: Sequence[Job]) -> SettingDifferences:
    """Compare the settings of runs. Another trainer's run is compared only in the keys that it has."""
    settings = [settings_in_effect(job) for job in jobs]
    trained_by_wb = [(job, own) for job, own in zip(jobs, settings, strict=True) if not job.is_external]
    keys = dict.fromkeys(key for _, own in trained_by_wb for key in own)
    for job, own in trained_by_wb:
        # A run lacks the keys that are newer than it is, and those that others have in deepspeed.overrides.
        unused = _unused_sections(job)
        own |= {key: _defaults().get(key) for key in keys if key not in own and _section(key) not in unused}

    differences = SettingDifferences({}, [{} for _ in jobs])
    for key in dict.fromkeys(key for own in settings for key in own):
        values = {index: own[key] for index, own in enumerate(settings) if key in own}
        first = next(iter(values.values()))
        if all(value == first for value in values.values()):
            continue
        texts = {index: json.dumps(value, sort_keys=True) for index, value in values.items()}
        [(commonest, count)] = Counter(texts.values()).most_common(1)
        for index, text in texts.items():
            if text == commonest and 2 * count > len(values):
                differences.usual[key] = values[index]
            else:
                differences.own[index][key] = values[index]
    return differences


def _section(key: str) -> str:
    return key.partition(".")[0]
