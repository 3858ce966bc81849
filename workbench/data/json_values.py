"""Parses one JSON value without losing anything: numbers keep their spelling, and no key hides another."""

import json
from collections import Counter
from typing import Any

from workbench.data.rows import MAX_NESTING, BadRow, too_deep


class WrittenFloat(float):
    """A number that remembers how it was written, so that the completion 1.50 is not trained as 1.5."""

    written: str

    def __new__(cls, written: str) -> "WrittenFloat":
        number = super().__new__(cls, written)
        number.written = written
        return number


def _dict_of_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise BadRow(f"has the key {repeated[:40]!r} twice", "Keep one of them.")
    return mapping


def _parse_constant(word: str) -> WrittenFloat | None:
    """Parse NaN, Infinity or -Infinity. pandas writes NaN for an empty cell, so it stands for null."""
    return None if word == "NaN" else WrittenFloat(word)


_DECODER = json.JSONDecoder(
    parse_float=WrittenFloat,
    parse_constant=_parse_constant,
    object_pairs_hook=_dict_of_unique_keys,
    strict=False,  # people break lines inside strings
)


def parse(text: str) -> Any:
    """Parse `text` as one JSON value, or raise `BadRow`."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise too_deep() from None
    except json.JSONDecodeError as error:
        raise invalid_json(error) from None
    except ValueError:  # Python's limit on converting text to int
        raise BadRow("holds a number of more than 4,300 digits", "Put it in quotes.") from None
    # A text with few brackets cannot nest deeply, which spares most rows the walk.
    if text.count("{") + text.count("[") > MAX_NESTING:
        _check_nesting(value)
    return value


def _check_nesting(value: Any) -> None:
    """Walk `value` one level at a time, and raise `BadRow` if it has too many."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    raise too_deep()


def invalid_json(error: json.JSONDecodeError) -> BadRow:
    """Make the error for a syntax error, quoting the text around it."""
    near = error.doc[max(0, error.pos - 20) : error.pos + 20].strip()
    return BadRow(f"not valid JSON: {error.msg.removesuffix(' at')}, near {near!r}")
