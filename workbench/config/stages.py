"""A stage's values: the file's own, with the stage's laid over them."""

import re
from typing import Any

from workbench.config.document import Key
from workbench.config.origins import forget, place_of
from workbench.errors import WorkbenchError, nearest
from workbench.findings import Place

STAGE_NAME = re.compile(r"\w[\w+=@-]{0,39}")


def within_stage(key: Key) -> Key:
    """`stages.sft.train.lr` is a `train.lr`."""
    return key[2:] if key[:1] == ("stages",) and len(key) > 2 else key


def check_stages(stages: Any, origins: dict[Key, Place]) -> None:
    if not isinstance(stages or {}, dict):
        fix = "Write each stage's name as a key, with its settings indented below."
        raise WorkbenchError("not a mapping", where=place_of(origins, ("stages",)), fix=fix)
    for name, own in (stages or {}).items():
        where = place_of(origins, ("stages", name))
        if not STAGE_NAME.fullmatch(name) or name == "latest":
            fix = "Use up to 40 letters, digits, _ and -. `latest` is reserved."
            raise WorkbenchError("cannot name a stage", where=where, fix=fix)
        if own is None:
            stages[name] = {}
        elif not isinstance(own, dict) or "stages" in own:
            fix = "Indent its settings below its name. A stage has no stages of its own."
            raise WorkbenchError("should hold the settings that it changes", where=where, fix=fix)


def require_stage(stages: dict[str, Any], stage: str, flag: str) -> None:
    if stage not in stages:
        match = nearest(stage, stages)
        listed = f"The stages are {', '.join(stages)}." if stages else "wb.yaml has no stages."
        raise WorkbenchError(
            f"no stage {stage!r}", where=Place(file=flag), fix=f"Did you mean {match}?" if match else listed
        )


def lay_over(values: dict[str, Any], origins: dict[Key, Place], stage: str) -> None:
    """Turn the file's values, and the places that they came from, into the stage's."""
    stages = values.pop("stages", None) or {}
    require_stage(stages, stage, "--stage")
    head = ("stages", stage)

    def merge(target: dict[str, Any], changes: dict[str, Any], section: Key) -> None:
        for name, value in changes.items():
            key = (*section, name)
            # Columns describe one file, so a stage's replace the others whole.
            merges = isinstance(target.get(name), dict) and key != ("data", "columns")
            if merges and isinstance(value, dict):
                merge(target[name], value, key)
            elif not (merges and value is None and not section):  # a heading alone changes nothing
                target[name] = value
                forget(origins, key)
                own = (*head, *key)
                above = (origins[own[:depth]] for depth in range(len(own), 0, -1) if own[:depth] in origins)
                if origin := next(above, None):
                    origins[key] = origin
                origins.update({k[2:]: at for k, at in origins.items() if k[: len(own)] == own})

    merge(values, stages[stage] or {}, ())
    forget(origins, ("stages",))
