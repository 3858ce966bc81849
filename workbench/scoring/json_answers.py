"""Reads the JSON that a completion gives as its answer, and compares it with the reference's.

Values are compared as JSON means them: the order of keys and the spelling of a number do not matter, and
`true` is not 1.
"""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

MAX_DEPTH = 100
"""JSON that is nested more deeply counts as invalid."""

Fields = dict[tuple[str | int, ...], tuple[type, Any]]
"""A JSON value, flattened: for the path to each leaf, the leaf's type and value."""

_FENCE = re.compile(r"```[ \t]*(?:json\w?)?[ \t]*\r?\n(.*?)```", re.DOTALL | re.IGNORECASE)
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]', re.DOTALL)
_OPENING = re.compile(r"[\[{]")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _leaves(value: Any, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    if len(path) > MAX_DEPTH:
        raise ValueError("nested too deeply")
    if value and isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(inner, (*path, key))
    else:
        yield path, value


def _parse(text: str) -> Fields | None:
    try:
        # Decimals keep every digit, so two long identifiers never round to one float.
        value = json.loads(text, parse_int=Decimal, parse_float=Decimal, parse_constant=_refuse_constant)
        return {path: (type(leaf), leaf) for path, leaf in _leaves(value, ())}
    except (ValueError, RecursionError, ArithmeticError):
        return None


def _bracketed(text: str) -> Iterator[str]:
    """Yield each outermost pair of brackets with its contents, up to the first that is never closed.

    What lies inside a broken or cut value is not looked at, since it would pass for valid JSON.
    """
    position = 0
    while opening := _OPENING.search(text, position):
        depth = 0
        for token in _STRING_OR_BRACKET.finditer(text, opening.start()):
            depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
            if depth == 0:
                position = token.end()
                yield text[opening.start() : position]
                break
        else:
            return


def find_json(text: str) -> Fields | None:
    """Return the JSON in `text`, or None if it has none that is valid.

    That is the whole text; else its last fenced block; else the last object among its words; else the last
    array, which comes second because prose has brackets too, as in "see [1]".
    """
    if (fields := _parse(text)) is not None:
        return fields
    text = text.rpartition("</think>")[2]  # a draft in the reasoning is not the answer
    spans = list(_bracketed(text))
    objects = [span for span in spans if span[0] == "{"]
    for candidate in [text, *reversed(_FENCE.findall(text)), *reversed(objects or spans)]:
        if (fields := _parse(candidate)) is not None:
            return fields
    return None


def json_valid(completion: str) -> bool:
    """Return whether the completion holds valid JSON."""
    return find_json(completion) is not None


def json_fields(completion: str, reference: str) -> float:
    """Return the share of fields that are right, of the reference's and those that the completion invents.

    A field is a leaf. The share is 1 only if the two are equal.
    """
    given, expected = find_json(completion), find_json(reference)
    if given is None or expected is None:
        return 0.0
    right = sum(given.get(path) == leaf for path, leaf in expected.items())
    # A leaf where the reference has a list or an object, or the reverse, is wrong once and not twice.
    containers = {path[:length] for path in expected for length in range(len(path))}
    invented = sum(
        path not in containers and not any(path[:length] in expected for length in range(len(path) + 1))
        for path in given
    )
    return right / (len(expected) + invented)


def json_equal(completion: str, reference: str) -> bool:
    """Return whether both texts hold the same JSON value."""
    return json_fields(completion, reference) == 1
