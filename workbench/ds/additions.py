"""Collect what a project adds to DeepSpeed's JSON, through `deepspeed.template` and `deepspeed.overrides`.

Each added key keeps the place where it is written, so that a finding about it can point to that line.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from workbench.config.document import Key, dotted
from workbench.config.project import Project
from workbench.ds import templating
from workbench.errors import WorkbenchError
from workbench.findings import Finding, Place

OVERRIDES = ("deepspeed", "overrides")
"""The section of wb.yaml whose keys are laid over DeepSpeed's JSON."""


def entries(tree: dict[str, Any], prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Yield every key of a nested mapping as it is written, with its value. A section precedes its keys."""
    for name, value in tree.items():
        yield (*prefix, name), value
        if isinstance(value, dict):
            yield from entries(value, (*prefix, name))


def leaves(tree: dict[str, Any]) -> Iterator[tuple[Key, Any]]:
    """Yield the keys of a nested mapping that are not sections, each under its `canonical_key`."""
    for key, value in entries(tree):
        if not isinstance(value, dict):
            yield canonical_key(key), value


def canonical_key(written: Key) -> Key:
    """Split names that have dots into sections, and spell the section `bfloat16` as `bf16`."""
    first, *rest = dotted(written).split(".")
    return ("bf16" if first == "bfloat16" else first, *rest)


def key_in_json(finding: Finding) -> str:
    """Return the dotted key in DeepSpeed's JSON that a finding on a template or an override is about."""
    return finding.where.removeprefix(f"{dotted(OVERRIDES)}.")


class Addition(NamedTuple):
    """One value that a project sets in DeepSpeed's JSON."""

    key: Key
    value: Any
    place: Place


@dataclass
class Additions:
    """All that a project's template and overrides set."""

    values: list[Addition] = field(default_factory=list)
    """In order: a later value replaces an earlier one at the same key."""
    places: dict[str, Place] = field(default_factory=dict)
    """Where each dotted key is written, sections included."""

    def add(self, written: Key, value: Any, place: Place) -> None:
        """Record a key. For a section only the place is recorded, since its keys are added one by one."""
        key = canonical_key(written)
        self.places[dotted(key)] = place
        for length in range(1, len(key)):  # a name with dots implies sections that are written nowhere else
            self.places.setdefault(dotted(key[:length]), place)
        if not isinstance(value, dict):
            self.values.append(Addition(key, value, place))

    def placed(self, finding: Finding) -> Finding | None:
        """Move a finding about the JSON to the line that set its key. Return None if no line did."""
        place = self.places.get(finding.where)
        if place is None:
            return None
        return replace(finding, where=place.key, file=place.file, line=place.line)


def additions_of(project: Project, variables: dict[str, Any]) -> Additions:
    """Render the project's template with `variables`, and collect its keys and then the overrides."""
    additions = Additions()
    if name := project.settings.deepspeed.template:
        if not project.path(name).is_file():
            raise WorkbenchError(
                f"no file {name}", where=project.where("deepspeed.template"), fix="Correct the path."
            )
        config, lines = templating.from_file(project.path(name), name, variables)
        for key, value in entries(config):
            additions.add(key, value, Place(dotted(key), name, lines.get(dotted(key))))
    for key, value in entries(project.settings.deepspeed.overrides, OVERRIDES):
        additions.add(key[len(OVERRIDES) :], value, replace(_origin_of(project, key), key=dotted(key)))
    return additions


def _origin_of(project: Project, key: Key) -> Place:
    """Find the line or flag that set an override's key, or else a key inside it, or else its section."""
    if origin := project.origins.get(key):
        return origin
    # `--set a.b.c=1` is also the origin of the sections a and a.b, which it makes.
    for inner, origin in project.origins.items():
        if inner[: len(key)] == key:
            return origin
    for length in range(len(key) - 1, 0, -1):
        if origin := project.origins.get(key[:length]):
            return origin
    return Place()
