"""Turn a DeepSpeed template into a dictionary: one of wb's own, or a project's Jinja or JSON file."""

import json
import re
import traceback
from bisect import bisect
from pathlib import Path
from typing import Any

from jinja2 import PackageLoader, StrictUndefined
from jinja2.sandbox import ImmutableSandboxedEnvironment

from workbench.config.document import MAX_DEPTH
from workbench.config.sandbox import render_within_limits
from workbench.ds.lint import json_file
from workbench.errors import WorkbenchError
from workbench.files import read_settings_text
from workbench.findings import Place

_LOADER = PackageLoader("workbench.templates", "deepspeed")
_BUILT_IN = ImmutableSandboxedEnvironment(loader=_LOADER, undefined=StrictUndefined)
_JINJA_FILE_NAMES = ("<template>", "<unknown>")
"""What a traceback calls a template that was given as text: while it runs, and while it is parsed."""


def built_in(role: str, variables: dict[str, Any]) -> dict[str, Any]:
    """Render wb's own template for `role`, which is `train` or `eval`."""
    return json.loads(_BUILT_IN.get_template(f"{role}.j2").render(variables))


def from_file(path: Path, name: str, variables: dict[str, Any]) -> tuple[dict[str, Any], dict[str, int]]:
    """Read a project's template. Return its values, and the line of each dotted key that has one.

    A `.json` file is taken as it is, and any other is rendered with Jinja first. `name` is what messages call
    the file.
    """
    source = read_settings_text(path)
    is_jinja = path.suffix.lower() != ".json"
    text = _render_jinja(source, name, variables) if is_jinja else source
    try:
        config = _strict_json_object(text)
    except (ValueError, RecursionError) as error:
        hint = "Lines count in the rendered text." if is_jinja else "Name a Jinja template *.j2."
        raise WorkbenchError(
            f"not valid JSON: {error}", where=name, fix=f"JSON allows no comments or trailing commas. {hint}"
        ) from None
    lines = json_file.parse(text, name).lines
    if text != source:
        lines = _lines_in_source(list(lines), source)
    return config, lines


def _render_jinja(source: str, name: str, variables: dict[str, Any]) -> str:
    try:
        return render_within_limits(source, variables, _LOADER)
    except Exception as error:  # an expression in a template can raise anything
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename in _JINJA_FILE_NAMES]
        raise WorkbenchError(
            f"the template failed: {error}",
            where=Place(file=name, line=lines[-1]) if lines else name,
            fix=f"It runs in Jinja's sandbox, with these variables: {', '.join(variables)}.",
        ) from None


def _strict_json_object(text: str) -> dict[str, Any]:
    """Parse a JSON object. Raise ValueError for a repeated key, NaN, infinity or deep nesting too."""
    config = json.loads(text, object_pairs_hook=_unique_keys)
    if not isinstance(config, dict) or _depth(config) > MAX_DEPTH:
        raise ValueError(f"it should be an object, at most {MAX_DEPTH} levels deep")
    json.dumps(config, allow_nan=False)
    return config


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} appears twice")
        mapping[key] = value
    return mapping


def _depth(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return 0
    return 1 + max(map(_depth, value), default=0)


def _lines_in_source(dotted_keys: list[str], source: str) -> dict[str, int]:
    """Find the line of a Jinja template that writes each key. A section must precede its keys.

    Jinja does not say which line wrote which output. So this looks for the key's quoted name, first from its
    section's line on, and then anywhere. A key whose name is computed or included gets no line.
    """
    line_starts = [0, *(match.end() for match in re.finditer("\n", source))]
    lines: dict[str, int] = {}
    for key in dotted_keys:
        section, _, name = key.rpartition(".")
        quoted = json.dumps(name)
        offset = source.find(quoted, line_starts[lines.get(section, 1) - 1])
        if offset < 0:
            offset = source.find(quoted)
        if offset >= 0:
            lines[key] = bisect(line_starts, offset)
    return lines
