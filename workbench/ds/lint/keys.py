"""The keys that DeepSpeed reads, and which of them an unknown one was meant to be.

keys.json is written by `python -m tests.ds.deepspeed_keys`.
"""

import json
from collections.abc import Iterable
from difflib import SequenceMatcher
from functools import cache
from pathlib import Path
from typing import Any

KEYS_FILE = Path(__file__).with_name("keys.json")

Spec = dict[str, Any]
"""What a key may be: `types`, `choices`, bounds, `default`. A `lax` value is converted by pydantic unless
it is `strict`, and a `closed` section refuses keys that it does not know."""


@cache
def table(name: str) -> dict[str, Any]:
    return json.loads(KEYS_FILE.read_text())[name]


@cache
def children(section: str) -> dict[str, Spec]:
    """By name. The top level is ""."""
    split = ((key.rpartition("."), spec) for key, spec in table("keys").items())
    return {name: spec for (parent, _, name), spec in split if parent == section}


def homes(name: str) -> list[str]:
    """The sections in which a key of this name is read."""
    found = [key.rpartition(".")[0] for key in table("keys") if key.rpartition(".")[2] == name]
    arguments = {
        "optimizer.params": table("optimizer")["adamw"],
        "scheduler.params": table("scheduler")["WarmupDecayLR"],
    }
    return found + [section for section, names in arguments.items() if name in names]


def misspelling_of(word: str, names: Iterable[str]) -> str | None:
    """Stricter than errors.nearest, since a match is an error: one slip in a short name, a few in a long."""
    word = word[:200].strip().lower().replace("-", "_")

    def likeness(name: str) -> float:
        match = SequenceMatcher(None, word, name.lower())
        slips = max(len(word), len(name)) - sum(block.size for block in match.get_matching_blocks())
        return match.ratio() if slips <= 1 or (len(name) >= 7 and match.ratio() >= 0.8) else 0

    best = max(names, key=likeness, default=None)
    return best if best and likeness(best) else None
