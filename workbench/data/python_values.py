"""Parses a list or an object as Python prints it, which is how pandas writes one into a cell.

The text is translated into JSON, token by token. Nothing in it is run.
"""

import ast
import json
import re
import warnings
from typing import Any

from workbench.data import json_values
from workbench.data.rows import BadRow

# NumPy prints a list as `array([...], dtype=object)`, or at the top level with no commas.
_TOKEN = re.compile(
    r"""(?P<string>'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")"""
    r"|(?P<array>array\((?=\[)|,\s*dtype=[\w'<]+\))"
    r"|(?P<word>[\w.+-]+)|(?P<mark>\S)",
    re.DOTALL,
)
_IN_JSON = {"True": "true", "False": "false", "None": "null", "nan": "null", "(": "[", ")": "]"}


def parse(text: str) -> Any:
    """Parse `text` as JSON or else as Python prints values, or raise JSON's `BadRow`."""
    try:
        return json_values.parse(text)
    except BadRow as error:
        try:
            return json_values.parse(_as_json(text))
        except (BadRow, SyntaxError, ValueError):
            raise error from None


def _as_json(text: str) -> str:
    pieces = []
    follows_value = False
    for token in _TOKEN.finditer(text):
        if token["array"]:
            continue
        piece = json.dumps(_string(token[0])) if token["string"] else _IN_JSON.get(token[0], token[0])
        if follows_value and piece not in (",", ":", "]", "}"):
            pieces.append(",")
        pieces.append(piece)
        follows_value = piece not in (",", ":", "[", "{")
    return "".join(pieces)


def _string(quoted: str) -> str:
    if "\\" not in quoted:
        return quoted[1:-1]
    with warnings.catch_warnings(action="ignore"):  # of an unknown escape, which stays as it is
        return str(ast.literal_eval(quoted))
