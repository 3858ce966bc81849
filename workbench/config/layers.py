"""Lays a stage and the command line over the values of wb.yaml, and tracks where each value came from.

A stage is one entry under `stages:`. It holds settings that replace the file's for one run of a pipeline.
`project.build` decides in which order the layers are applied.
"""

import re
from copy import deepcopy
from dataclasses import replace
from typing import Any

from workbench.config.document import Document, Key, dotted, put
from workbench.config.root import FILE_NAME
from workbench.config.schema import Settings
from workbench.errors import WorkbenchError, nearest
from workbench.findings import Place

_STAGE_NAME = re.compile(r"\w[\w+=@-]{0,39}")


def place_of(origins: dict[Key, Place], key: Key) -> Place:
    """Return the place of `key`: its own origin, or the flag that set a section around it."""
    for length in range(len(key), 0, -1):
        origin = origins.get(key[:length])
        # A key that the file leaves out has no line, even if its section has one.
        if origin and (length == len(key) or origin.line is None):
            # If the value was copied from another key, the origin names that key, and so does the result.
            return replace(origin, key=origin.key or dotted(key))
    return Place(dotted(key))


class LayeredValues:
    """Settings that are not validated yet. They start as a copy of the file's, and are changed in place."""

    def __init__(self, document: Document) -> None:
        values = {} if document.values is None else deepcopy(document.values)
        if not isinstance(values, dict):
            raise WorkbenchError("not a mapping", where=FILE_NAME, fix="Write one `key: value` a line.")
        self.values: dict[str, Any] = values
        self.origins = {key: Place(file=FILE_NAME, line=line) for key, line in document.lines.items()}
        """The line of wb.yaml, or the flag, that gave each key its value."""

    def where(self, key: Key) -> Place:
        """Return the place to name in an error about `key`."""
        return place_of(self.origins, key)

    def set(self, key: Key, value: Any, flag: str) -> None:
        """Replace the value of `key` with one that `flag` gave."""
        put(self.values, key, deepcopy(value))
        self._forget_origins(key)
        self.origins[key] = Place(file=flag)
        if key[0] not in Settings.model_fields:
            # The error for `--set trian.lr=1` is about `trian`, and has to name the flag too.
            self.origins.setdefault(key[:1], Place(file=flag))

    def check_stages(self) -> None:
        """Refuse a `stages:` section of the wrong form. Turn a stage that has only its name into `{}`."""
        stages = self.values.get("stages") or {}
        if not isinstance(stages, dict):
            fix = "Write each stage's name as a key, with its settings indented below."
            raise WorkbenchError("not a mapping", where=self.where(("stages",)), fix=fix)
        for name, changes in stages.items():
            where = self.where(("stages", name))
            if not _STAGE_NAME.fullmatch(name) or name == "latest":
                fix = "Use up to 40 letters, digits, _ and -. `latest` is reserved."
                raise WorkbenchError("cannot name a stage", where=where, fix=fix)
            if changes is None:
                stages[name] = {}
            elif not isinstance(changes, dict) or "stages" in changes:
                fix = "Indent its settings below its name. A stage has no stages of its own."
                raise WorkbenchError("should hold the settings that it changes", where=where, fix=fix)

    def require_stage(self, stage: str, flag: str) -> None:
        """Refuse the name that `flag` gave if there is no such stage."""
        stages = self.values.get("stages") or {}
        if stage in stages:
            return
        if match := nearest(stage, stages):
            fix = f"Did you mean {match}?"
        elif stages:
            fix = f"The stages are {', '.join(stages)}."
        else:
            fix = "wb.yaml has no stages."
        raise WorkbenchError(f"no stage {stage!r}", where=Place(file=flag), fix=fix)

    def apply_stage(self, stage: str) -> None:
        """Merge a stage's settings into the rest, and remove the `stages:` section."""
        self.require_stage(stage, "--stage")
        changes = self.values.pop("stages")[stage] or {}
        self._merge(self.values, changes, stage, section=())
        self._forget_origins(("stages",))

    def _merge(self, target: dict[str, Any], changes: dict[str, Any], stage: str, section: Key) -> None:
        for name, value in changes.items():
            key = (*section, name)
            # These describe one data file, so a stage's replaces the top-level one as a whole.
            describes_a_file = key in (("data", "columns"), ("data", "format"))
            is_mergeable = isinstance(target.get(name), dict) and not describes_a_file
            # A stage's `train:` with nothing below it reads as None, and must not erase that section.
            is_heading_alone = is_mergeable and value is None and not section
            if is_mergeable and isinstance(value, dict):
                self._merge(target[name], value, stage, key)
            elif not is_heading_alone:
                target[name] = value
                self._take_origins_from_stage(key, stage)

    def _take_origins_from_stage(self, key: Key, stage: str) -> None:
        """Make `key`, and the keys inside it, point to where the stage sets them."""
        self._forget_origins(key)
        in_stage = ("stages", stage, *key)
        # A flag that set a section of the stage is recorded at that section, and not at each key inside it.
        for length in range(len(in_stage), 0, -1):
            if in_stage[:length] in self.origins:
                self.origins[key] = self.origins[in_stage[:length]]
                break
        for inner in self._keys_within(in_stage):
            self.origins[inner[2:]] = self.origins[inner]

    def _keys_within(self, key: Key) -> list[Key]:
        return [known for known in self.origins if known[: len(key)] == key]

    def _forget_origins(self, key: Key) -> None:
        for known in self._keys_within(key):
            del self.origins[known]
