"""JSON read so that nothing in it changes on the way."""

import json
from collections import Counter
from typing import Any

from workbench.data.rows import MAX_NESTING, BadRow, too_deep


class WrittenFloat(float):
    """A number that remembers how it was written, so that an answer of 1.50 stays 1.50."""

    written: str

    def __new__(cls, written: str) -> "WrittenFloat":
        number = super().__new__(cls, written)
        number.written = written
        return number


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise BadRow(f"has the key {repeated[:40]!r} twice", "Keep one of them.")
    return mapping


# pandas writes NaN for an empty cell. People break lines inside strings, which strict=False allows.
_DECODER = json.JSONDecoder(
    parse_float=WrittenFloat,
    parse_constant=lambda word: None if word == "NaN" else WrittenFloat(word),
    object_pairs_hook=_mapping,
    strict=False,
)


def check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    raise too_deep()


def parse(text: str) -> Any:
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise too_deep() from None
    except json.JSONDecodeError as error:
        raise invalid(error) from None
    except ValueError:
        raise BadRow("holds a number of more than 4,300 digits", "Put it in quotes.") from None
    if text.count("{") + text.count("[") > MAX_NESTING:
        check_nesting(value)
    return value


def invalid(error: json.JSONDecodeError) -> BadRow:
    near = error.doc[max(0, error.pos - 20) : error.pos + 20].strip()
    return BadRow(f"not valid JSON: {error.msg.removesuffix(' at')}, near {near!r}")
