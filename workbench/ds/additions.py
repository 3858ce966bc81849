"""What a project adds to DeepSpeed's JSON, by template and overrides, and where each key is written."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.config.document import Key, dotted
from workbench.config.project import Project
from workbench.ds import templating
from workbench.errors import WorkbenchError
from workbench.findings import Finding, Place

OVERRIDES = ("deepspeed", "overrides")


def entries(tree: dict[str, Any], prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Every key as it is written, sections included."""
    for name, value in tree.items():
        yield (*prefix, name), value
        if isinstance(value, dict):
            yield from entries(value, (*prefix, name))


def leaves(tree: dict[str, Any]) -> Iterator[tuple[Key, Any]]:
    """A name with dots in it stands for sections."""
    for key, value in entries(tree):
        if not isinstance(value, dict):
            yield tuple(dotted(key).split(".")), value


def is_auto(value: Any) -> bool:
    """Hugging Face's word for "the trainer's own value"."""
    return str(value).strip().lower() == "auto"


@dataclass
class Additions:
    values: list[tuple[Key, Any, dict[str, Any]]] = field(default_factory=list)
    """Each with its place. A later one replaces an earlier."""
    places: dict[str, dict[str, Any]] = field(default_factory=dict)

    def add(self, written: Key, value: Any, **place: Any) -> None:
        key = tuple(dotted(written).split("."))
        key = ("bf16", *key[1:]) if key[0] == "bfloat16" else key
        self.places[dotted(key)] = place
        for length in range(1, len(key)):
            self.places.setdefault(dotted(key[:length]), place)
        if not isinstance(value, dict):
            self.values.append((key, value, place))

    def placed(self, finding: Finding) -> Finding | None:
        """At the line that asked for its key, if one did."""
        place = self.places.get(finding.where)
        return replace(finding, **place) if place else None


def additions_of(project: Project, variables: dict[str, Any]) -> Additions:
    found = Additions()
    if name := project.settings.deepspeed.template:
        if not project.path(name).is_file():
            raise WorkbenchError(
                f"no file {name}", where=project.where("deepspeed.template"), fix="Correct the path."
            )
        config, lines = templating.from_file(project.path(name), name, variables)
        for key, value in entries(config):
            found.add(key, value, where=dotted(key), file=name, line=lines.get(dotted(key)))
    for key, value in entries(project.settings.deepspeed.overrides, OVERRIDES):
        origins = [project.origins.get(key[:length]) for length in range(len(key), 0, -1)]
        # `--set a.b.c=1` is the origin of the sections that it makes, too.
        origins.insert(
            1, next((at for inner, at in project.origins.items() if inner[: len(key)] == key), None)
        )
        origin = next(filter(None, origins), Place())
        found.add(key[2:], value, where=dotted(key), file=origin.file, line=origin.line)
    return found
