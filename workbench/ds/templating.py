"""From a Jinja template or a JSON file to a dictionary."""

import json
import traceback
from pathlib import Path
from typing import Any

from jinja2 import PackageLoader, StrictUndefined, Template
from jinja2.sandbox import ImmutableSandboxedEnvironment

from workbench.config.document import MAX_DEPTH
from workbench.ds.lint import json_file
from workbench.errors import WorkbenchError
from workbench.files import MAX_SETTINGS_BYTES, read_settings_text
from workbench.findings import Place

_environment = ImmutableSandboxedEnvironment(
    loader=PackageLoader("workbench.templates", "deepspeed"), undefined=StrictUndefined, trim_blocks=False
)


def _render(template: Template, variables: dict[str, Any]) -> str:
    pieces, size = [], 0
    for piece in template.generate(variables):
        size += len(piece)
        if size > MAX_SETTINGS_BYTES:
            raise ValueError("it renders more than the limit of 1 MiB")
        pieces.append(piece)
    return "".join(pieces)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} appears twice")
        mapping[key] = value
    return mapping


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def built_in(role: str, variables: dict[str, Any]) -> dict[str, Any]:
    return json.loads(_render(_environment.get_template(f"{role}.j2"), variables))


def _lines(source: str, rendered: str, name: str) -> dict[str, int]:
    """For each key, the line of the template that writes it, if one does in so many words."""
    lines, found = source.split("\n"), {}
    for key, line in json_file.parse(rendered, name).lines.items():
        quoted = json.dumps(key.rpartition(".")[2])
        if source == rendered:
            found[key] = line
        elif having := [number for number, text in enumerate(lines, 1) if quoted in text]:
            section = found.get(key.rpartition(".")[0], 1)
            found[key] = next((number for number in having if number >= section), having[0])
    return found


def from_file(path: Path, name: str, variables: dict[str, Any]) -> tuple[dict[str, Any], dict[str, int]]:
    """With the line of each dotted key."""
    source = text = read_settings_text(path)
    is_template = path.suffix.lower() != ".json"
    if is_template:
        try:
            text = _render(_environment.from_string(text), variables)
        except Exception as error:  # an expression in a template can raise anything
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename in ("<template>", "<unknown>")]
            raise WorkbenchError(
                f"the template failed: {error}",
                where=Place(file=name, line=lines[-1]) if lines else name,
                fix=f"It runs in Jinja's sandbox, with these variables: {', '.join(variables)}.",
            ) from None
    try:
        config = json.loads(text, object_pairs_hook=_unique_keys)
        if not isinstance(config, dict) or _depth(config) > MAX_DEPTH:
            raise ValueError(f"it should be an object, at most {MAX_DEPTH} levels deep")
        json.dumps(config, allow_nan=False)
    except (ValueError, RecursionError) as error:
        hint = "Lines count in the rendered text." if is_template else "Name a Jinja template *.j2."
        raise WorkbenchError(
            f"not valid JSON: {error}", where=name, fix=f"JSON allows no comments or trailing commas. {hint}"
        ) from None
    return config, _lines(source, text, name)
