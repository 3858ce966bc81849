"""The table of the keys that DeepSpeed reads, and the check of a value against its entry.

DeepSpeed publishes no schema. `python -m tests.ds.deepspeed_keys` extracts one from the installed DeepSpeed
and writes it to keys.json.
"""

import json
import operator
import sys
from collections.abc import Iterable
from contextlib import suppress
from difflib import SequenceMatcher
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from workbench.errors import nearest

KEYS_FILE = Path(__file__).with_name("keys.json")

KeySpec = dict[str, Any]
"""A key's entry in keys.json. Every field is optional:

types        the names of the types that the value may have
choices      the only values that it may have; with `any_case`, in any letter case
ge gt le lt  bounds on a number
items        the spec of each item of a list
filled       the value is a folder's name, and may not be empty
default      the value that DeepSpeed uses if the key is absent
lax          pydantic reads the key, and so converts "8" to 8, unless the key is also `strict`
closed       the key is a section that refuses keys that it does not know
same_as      the key is another name for this sibling key
replaced_by  the key is deprecated in favour of this sibling key, or of nothing if that is ""
required     the key is an argument of an optimizer or scheduler, and has no default
"""

_TYPES: dict[str, tuple[type, str]] = {
    "bool": (bool, "true or false"),
    "int": (int, "a whole number"),
    "float": (float, "a number"),
    "str": (str, "text"),
    "list": (list, "a list"),
    "dict": (dict, "a {...} section"),
    "null": (type(None), "null"),
    "python": (type, "left out, since only Python code can set it"),
}
"""For each name in a spec's `types`, the Python type and how a message describes it."""
_BOUNDS = {
    "ge": (operator.ge, "at least"),
    "gt": (operator.gt, "above"),
    "le": (operator.le, "at most"),
    "lt": (operator.lt, "below"),
}
_type_adapter = cache(TypeAdapter)


@cache
def table(name: str) -> dict[str, Any]:
    """Return one of the tables in keys.json.

    `keys` has a spec for each dotted key, and `removed` the keys that DeepSpeed has dropped. `optimizer` and
    `scheduler` have, for each class, a spec for each of its arguments, or None if those are unknown.
    """
    return json.loads(KEYS_FILE.read_text())[name]


def spec_of(key: str) -> KeySpec:
    """Return the spec of a dotted key, which is empty if the table lacks the key."""
    return table("keys").get(key, {})


@cache
def children(section: str) -> dict[str, KeySpec]:
    """Return the specs of the keys directly inside a section, by name. The top level is the section ""."""
    specs = {}
    for key, spec in table("keys").items():
        parent, _, name = key.rpartition(".")
        if parent == section:
            specs[name] = spec
    return specs


def sections_with(name: str) -> list[str]:
    """List the sections in which DeepSpeed reads a key of this name."""
    sections = []
    for key in table("keys"):
        parent, _, last = key.rpartition(".")
        if last == name:
            sections.append(parent)
    # The usual optimizer and scheduler stand in for all.
    if name in table("optimizer")["adamw"]:
        sections.append("optimizer.params")
    if name in table("scheduler")["WarmupDecayLR"]:
        sections.append("scheduler.params")
    return sections


def misspelling_of(word: str, names: Iterable[str]) -> str | None:
    """Return the name that `word` is a typo of, if any.

    This is stricter than `errors.nearest`, because a match turns a warning into an error. It allows one wrong
    character in any name, and a few in a long one.
    """
    word = word[:200].strip().lower().replace("-", "_")

    def likeness(name: str) -> float:
        match = SequenceMatcher(None, word, name.lower())
        shared = sum(block.size for block in match.get_matching_blocks())
        wrong_characters = max(len(word), len(name)) - shared
        is_close = wrong_characters <= 1 or (len(name) >= 7 and match.ratio() >= 0.8)
        return match.ratio() if is_close else 0

    best = max(names, key=likeness, default=None)
    return best if best and likeness(best) else None


def validated(value: Any, spec: KeySpec) -> Any:
    """Return a value as DeepSpeed will hold it, after any conversion.

    Raise ValueError if DeepSpeed cannot use it. The error's text completes the sentence "It should be ...".
    """
    if spec.get("types"):
        value = _as_allowed_type(value, spec)
    if value is None:
        return None
    # Written with `not` so that NaN fails too. math.isfinite would overflow on a huge integer.
    if isinstance(value, int | float) and not abs(value) <= sys.float_info.max:
        raise ValueError("finite")
    if spec.get("filled") and not value:
        raise ValueError("a folder's name")
    if choices := spec.get("choices"):
        if spec.get("any_case"):
            value = next((choice for choice in choices if choice.lower() == value.lower()), value)
        if value not in choices:
            raise ValueError(_one_of(choices, value))
    for bound, (holds, words) in _BOUNDS.items():
        if bound in spec and not holds(value, spec[bound]):
            raise ValueError(f"{words} {spec[bound]}")
    if "items" in spec:
        for item in value:
            try:
                validated(item, spec["items"])
            except ValueError as error:
                raise ValueError(f"a list in which each item is {error}") from None
    return value


def _as_allowed_type(value: Any, spec: KeySpec) -> Any:
    """Convert a value to the first of the spec's types that takes it, or raise as `validated` does."""
    for name in spec["types"]:
        with suppress(ValueError):
            return _as_type(value, _TYPES[name][0], spec)
    if "choices" in spec:
        raise ValueError(_one_of(spec["choices"], value))
    descriptions = [_TYPES[name][1] for name in spec["types"] if name != "null"]
    raise ValueError(" or ".join(descriptions) or "null")


def _as_type(value: Any, kind: type, spec: KeySpec) -> Any:
    is_number = type(value) in (int, float)  # isinstance would count true and false
    if kind is float and is_number:
        return value
    if kind is int and is_number:
        return _type_adapter(int).validate_python(value)  # takes 5e8, and refuses 0.5
    if kind is not int and isinstance(value, kind):
        return value
    # Outside its pydantic models DeepSpeed converts no text: "false" is true, and "8" fails in a later sum.
    is_converted = (is_number or spec.get("lax")) and not spec.get("strict")
    if kind in (bool, int, float) and is_converted:
        return _type_adapter(kind).validate_python(value)
    raise ValueError


def _one_of(choices: list[Any], value: Any) -> str:
    names = [str(choice) for choice in choices]
    text = f"one of {', '.join(names)}"
    if isinstance(value, str) and (match := nearest(value, names)):
        text += f". Did you mean {match}?"
    return text
