"""The setting to add when a source's columns are not understood."""

import json
import re
from typing import Any

from workbench.data.columns import KNOWN, NAMES, normal

_LONGEST_NAME = 40


def _is_turns(value: Any) -> bool:
    return _is_rows(value) and bool({"role", "from"} & {normal(key) for key in value[0]})


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _as_yaml(name: str) -> str:
    is_bare = re.fullmatch(r"[^\W\d]\w*", name) and name.lower() not in ("null", "true", "false")
    return name if is_bare else json.dumps(name[:_LONGEST_NAME], ensure_ascii=False)


def advice(fields: dict[str, Any], is_table: bool) -> str:
    """Filled in with the row's own names."""
    name_them = "Name them under `data:` in wb.yaml, as in"
    for key, value in fields.items():
        if _is_turns(value):
            return f"{name_them} `columns: {{messages: {_as_yaml(key)}}}`."
        if _is_rows(value) and len(value) > 1 and len(fields) < 4:
            return f"If the rows are nested under {_as_yaml(key)}, save that list alone as the file."
    numbered = "`columns: {prompt: 1, response: 2}`" if len(fields) > 1 else "`columns: {text: 1}`"
    if is_table and any(len(key) > _LONGEST_NAME for key in fields):
        return f"If the file has no header, number its columns under `data:` in wb.yaml: {numbered}."
    others = (key for key in fields if normal(key) not in KNOWN and not re.search(r"(^|_)id$", normal(key)))
    prompt, response = (
        _as_yaml(next((key for key in fields if normal(key) in NAMES[role]), None) or next(others, "NAME"))
        for role in ("prompt", "response")
    )
    fix = f"{name_them} `columns: {{prompt: {prompt}, response: {response}}}`"
    fix += f", or `columns: {{text: {prompt}}}` for plain text."
    return fix + f" If the file has no header, number them: {numbered}." * is_table
