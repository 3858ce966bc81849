"""Parse a DeepSpeed config's text as DeepSpeed does, and keep the line of each key.

DeepSpeed reads its config as Hjson, which allows comments, trailing commas and text without quotes.
"""

import json
import re
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hjson import decoder

from workbench.config.document import MAX_DEPTH
from workbench.errors import WorkbenchError
from workbench.findings import Finding, Place

MAX_KEYS = 2000
"""Far more than DeepSpeed has. It bounds the time spent on looking for what each unknown key may mean."""


@dataclass
class ConfigFile:
    """A parsed DeepSpeed config file."""

    name: str
    """What messages call the file."""
    values: dict[str, Any] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)
    """The line of each dotted key. A section precedes its keys."""
    findings: list[Finding] = field(default_factory=list)
    """What is wrong with the text itself: repeated keys, and syntax that only Hjson allows."""

    def line_of(self, key: str) -> int:
        """Return the line of a dotted key, or of its nearest section if the file leaves the key out."""
        while key and key not in self.lines:
            key = key.rpartition(".")[0]
        return self.lines.get(key, 1)


class UnreadableError(WorkbenchError):
    """A file whose text is no DeepSpeed config at all, so that none of its keys can be checked."""

    def __init__(self, name: str, message: str, fix: str, line: int = 1) -> None:
        super().__init__(message, where=Place(file=name, line=line), fix=fix)


def parse(text: str, name: str) -> ConfigFile:
    """Parse the text of the file that messages call `name`. Raise `UnreadableError` if that fails."""
    text = re.sub(r"\r\n?", "\n", text)
    file = ConfigFile(name)
    newlines = [match.start() for match in re.finditer("\n", text)]
    try:
        file.values = _to_plain(_decode(text), file, newlines)
    except RecursionError:
        raise UnreadableError(name, f"nested past the limit of {MAX_DEPTH} levels", "Flatten it.") from None
    # Hjson raises IndexError for a comment that never ends, and OverflowError for 1e999.
    except (ValueError, IndexError, OverflowError) as error:
        # Hjson reads many typos as text without quotes, and fails only further on. So the error of the strict
        # JSON parser, which stops nearer to the typo, is preferred.
        cause = _strict_json_error(text) or error
        message = f"not valid JSON: {getattr(cause, 'msg', cause)}"
        fix = "Look for a missing quote, comma or brace, here or just above."
        raise UnreadableError(name, message, fix, getattr(cause, "lineno", 1)) from None
    if not isinstance(file.values, dict) or not text.strip():
        raise UnreadableError(name, "not a JSON object", "A DeepSpeed config is one {...} of keys.")
    if strict := _strict_json_error(text):
        message = f"not strict JSON ({strict.msg}): DeepSpeed reads it, but Hugging Face's Trainer does not"
        fix = "Remove comments and trailing commas, and put names and text in double quotes."
        file.findings.append(Finding("warning", "", message, fix, name, strict.lineno))
    return file


@dataclass
class _JsonObject:
    """An object as it is written. Unlike a dictionary, it keeps a key that is repeated."""

    entries: list[tuple[str, Any, int]]
    """Each key with its value, and the offset in the text of the colon between them."""


def _decode(text: str) -> Any:
    """Decode Hjson, with each object as a `_JsonObject`. Hjson has no hook that is told a key's position."""
    reader = decoder.HjsonDecoder(object_pairs_hook=list)
    reader.parse_object = _parse_object
    reader.scan_once, reader.scan_object_once = decoder.make_scanner(reader)
    return reader.decode(text)


def _parse_object(state: Any, encoding: str, strict: bool, scan: Callable[..., Any], *rest: Any) -> Any:
    """Stand in for Hjson's parser of objects, and note where each value is scanned from."""
    colons = []

    def scan_value(text: str, start: int) -> Any:
        colons.append(text.rfind(":", 0, start))
        return scan(text, start)

    pairs, end = decoder.JSONObject(state, encoding, strict, scan_value, *rest)
    return _JsonObject([(key, value, colon) for (key, value), colon in zip(pairs, colons, strict=True)]), end


def _to_plain(node: Any, file: ConfigFile, newlines: list[int], prefix: str = "", depth: int = 0) -> Any:
    """Turn decoded Hjson into lists and dictionaries, and record its lines and repeated keys in `file`.

    `newlines` has the offset of each line break, and `prefix` is the node's dotted key followed by a dot.
    """
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(node, list):
        return [
            _to_plain(item, file, newlines, f"{prefix}{index}.", depth + 1) for index, item in enumerate(node)
        ]
    if not isinstance(node, _JsonObject):
        return node
    mapping: dict[str, Any] = {}
    for name, value, offset in node.entries:
        key = prefix + name
        line = bisect(newlines, offset) + 1
        if name in mapping:
            message = f"duplicate key, also on line {file.lines[key]}"
            file.findings.append(Finding("error", key, message, "Keep one.", file.name, line))
        file.lines[key] = line
        if len(file.lines) + len(file.findings) > MAX_KEYS:
            message = f"past the limit of {MAX_KEYS:,} keys"
            raise UnreadableError(file.name, message, "Is it the right file?", line)
        mapping[name] = _to_plain(value, file, newlines, f"{key}.", depth + 1)
    return mapping


def _strict_json_error(text: str) -> json.JSONDecodeError | None:
    """Return the first place where the text is not standard JSON, if there is one."""
    try:
        json.loads(text, parse_int=float)  # `int` would refuse a number with thousands of digits
    except json.JSONDecodeError as error:
        return error
    except RecursionError:
        pass
    return None
