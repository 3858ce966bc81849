"""A DeepSpeed config's text, read as DeepSpeed reads it (as Hjson), with the line of each key."""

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


@dataclass
class ConfigFile:
    name: str
    values: dict[str, Any] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)
    """By dotted key."""
    findings: list[Finding] = field(default_factory=list)
    """What is wrong with the text itself."""

    def line_of(self, key: str) -> int:
        """A key that the file leaves out gets its section's line."""
        while key and key not in self.lines:
            key = key.rpartition(".")[0]
        return self.lines.get(key, 1)


class UnreadableError(WorkbenchError):
    def __init__(self, name: str, message: str, fix: str, line: int = 1) -> None:
        super().__init__(message, where=Place(file=name, line=line), fix=fix)
        self.finding = Finding("error", "", message, fix, name, line)


@dataclass
class _Object:
    entries: list[tuple[str, Any, int]]
    """Key, value and the key's place in the text. Unlike a dictionary, it keeps a repeated key."""


def _parse_object(state: Any, encoding: str, strict: bool, scan: Callable[..., Any], *rest: Any) -> Any:
    colons = []

    def scan_value(text: str, start: int) -> Any:
        colons.append(text.rfind(":", 0, start))
        return scan(text, start)

    pairs, end = decoder.JSONObject(state, encoding, strict, scan_value, *rest)
    return _Object([(key, value, colon) for (key, value), colon in zip(pairs, colons, strict=True)]), end


def _decode(text: str) -> Any:
    reader = decoder.HjsonDecoder(object_pairs_hook=list)
    reader.parse_object = _parse_object
    reader.scan_once, reader.scan_object_once = decoder.make_scanner(reader)
    return reader.decode(text)


def parse(text: str, name: str) -> ConfigFile:
    text = re.sub(r"\r\n?", "\n", text)
    breaks = [match.start() for match in re.finditer("\n", text)]
    file = ConfigFile(name)

    def plain(node: Any, prefix: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(node, list):
            return [plain(item, f"{prefix}{index}.", depth + 1) for index, item in enumerate(node)]
        if not isinstance(node, _Object):
            return node
        mapping: dict[str, Any] = {}
        for key, value, place in node.entries:
            line = bisect(breaks, place) + 1
            if key in mapping:
                message = f"duplicate key, also on line {file.lines[prefix + key]}"
                file.findings.append(Finding("error", prefix + key, message, "Keep one.", name, line))
            file.lines[prefix + key] = line
            if len(file.lines) + len(file.findings) > MAX_KEYS:
                raise UnreadableError(
                    name, f"past the limit of {MAX_KEYS:,} keys", "Is it the right file?", line
                )
            mapping[key] = plain(value, f"{prefix}{key}.", depth + 1)
        return mapping

    syntax = "Look for a missing quote, comma or brace, here or just above."
    try:
        file.values = plain(_decode(text), "", 0)
    except RecursionError:
        raise UnreadableError(name, f"nested past the limit of {MAX_DEPTH} levels", "Flatten it.") from None
    except (ValueError, IndexError, OverflowError) as error:  # the last two: an open comment, and 1e999
        # Hjson takes much for text without quotes, so JSON's own parser stops nearer to the slip.
        cause: Any = _strict_error(text) or error
        message = f"not valid JSON: {getattr(cause, 'msg', cause)}"
        raise UnreadableError(name, message, syntax, getattr(cause, "lineno", 1)) from None
    if not isinstance(file.values, dict) or not text.strip():
        raise UnreadableError(name, "not a JSON object", "A DeepSpeed config is one {...} of keys.")
    if strict := _strict_error(text):
        message = f"not strict JSON ({strict.msg}): DeepSpeed reads it, but Hugging Face's Trainer does not"
        fix = "Remove comments and trailing commas, and put names and text in double quotes."
        file.findings.append(Finding("warning", "", message, fix, name, strict.lineno))
    return file


def _strict_error(text: str) -> json.JSONDecodeError | None:
    try:
        json.loads(text, parse_int=float)
    except json.JSONDecodeError as error:
        return error
    except RecursionError:
        pass
    return None
