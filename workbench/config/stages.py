"""A stage's values: the file's own, with the stage's laid over them."""

import re
from typing import Any

from workbench.config.document import Key
from workbench.errors import WorkbenchError, nearest

# Where `run:STAGE` means an earlier stage of the same pipeline.
LINK_KEYS = ("model", "ppo.reward_model", "grpo.reward_model")
STAGE_NAME = re.compile(r"\w[\w+=@-]{0,39}")


def within_stage(key: Key) -> Key:
    """`stages.sft.train.lr` is a `train.lr`."""
    return key[2:] if key[:1] == ("stages",) and len(key) > 2 else key


def forget(origins: dict[Key, str], key: Key) -> None:
    for known in [known for known in origins if known[: len(key)] == key]:
        del origins[known]


def lay_over(values: dict[str, Any], origins: dict[Key, str], stage: str) -> None:
    """Turn the file's values, and the places that they came from, into the stage's."""
    stages = values.pop("stages", None) or {}
    if stage not in stages:
        match = nearest(stage, stages)
        listed = f"The stages are {', '.join(stages)}." if stages else "wb.yaml has no stages."
        raise WorkbenchError(
            f"no stage {stage!r}", where="--stage", fix=f"Did you mean {match}?" if match else listed
        )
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
                origins[key] = next(above, "")
                origins.update({k[2:]: at for k, at in origins.items() if k[: len(own)] == own})

    merge(values, stages[stage] or {}, ())
    forget(origins, ("stages",))
