"""Whether DeepSpeed can use a value."""

import json
import operator
import sys
from contextlib import suppress
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from workbench.ds.lint.keys import Spec
from workbench.errors import nearest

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
_BOUNDS = {
    "ge": (operator.ge, "at least"),
    "gt": (operator.gt, "above"),
    "le": (operator.le, "at most"),
    "lt": (operator.lt, "below"),
}
_adapter = cache(TypeAdapter)


def shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _as_type(value: Any, name: str, spec: Spec) -> Any:
    kind = _TYPES[name][0]
    is_number = type(value) in (int, float)
    if (isinstance(value, kind) and (kind is not int or is_number)) or (kind is float and is_number):
        return value
    # Outside its pydantic models DeepSpeed converts nothing: "false" is true, and "8" fails in a later sum.
    converts = (is_number or spec.get("lax")) and not spec.get("strict")
    if (kind is int and is_number) or (kind in (bool, int, float) and converts):
        return _adapter(kind).validate_python(value)
    raise ValueError


def checked(value: Any, spec: Spec) -> Any:
    """The value as DeepSpeed will have it. Raises ValueError with what it should be."""
    if types := spec.get("types"):
        for name in types:
            with suppress(ValueError):
                value = _as_type(value, name, spec)
                break
        else:
            if "choices" not in spec:
                raise ValueError(" or ".join(_TYPES[name][1] for name in types if name != "null") or "null")
            raise ValueError(_one_of(spec["choices"], value))
    if value is None:
        return None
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
    for item in value if "items" in spec else ():
        try:
            checked(item, spec["items"])
        except ValueError as error:
            raise ValueError(f"a list in which each item is {error}") from None
    return value


def _one_of(choices: list[Any], value: Any) -> str:
    match = isinstance(value, str) and nearest(value, map(str, choices))
    return f"one of {', '.join(map(str, choices))}" + (f". Did you mean {match}?" if match else "")
