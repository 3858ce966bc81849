"""The JSON Schema of wb.yaml, with which an editor completes, explains and checks its keys.

pydantic's own schema describes the values after validation. A file may also hold the looser forms that the
validators in `values` accept, and an editor must not mark those as wrong, so they are added here.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from workbench import dtypes
from workbench.config.root import FILE_NAME
from workbench.config.schema import Settings, SourceSettings
from workbench.config.scorer_settings import CHECKS, Reward
from workbench.config.values import EMPTY_IS_MAPPING, LOWER_CASE, ONE_IS_LIST
from workbench.files import read_settings_text, write_text

SCHEMA_FILE = "wb.schema.json"
_LINK = "# yaml-language-server: $schema="
"""The comment by which the YAML support of VS Code, Neovim, Zed and JetBrains finds a file's schema."""

# Numbers may be quoted. A reader of YAML 1.1 also takes the unquoted 1e-4 for text.
_INTEGER = r"^[-+]?[0-9][0-9_]*$"
_NUMBER = r"^[-+]?([0-9][0-9_]*\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def _in_any_case(words: Iterable[str]) -> str:
    """Return a pattern for one of the words. JSON Schema has no flag for ignoring the case."""
    return "^(" + re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", "|".join(words)) + ")$"


def _choice(words: Iterable[str], spellings: Iterable[str]) -> JsonSchemaValue:
    """Offer `words` for completion, and accept `spellings`."""
    return {"anyOf": [{"enum": list(words)}, {"type": "string", "pattern": _in_any_case(spellings)}]}


def _with_any_case(schema: JsonSchemaValue) -> JsonSchemaValue:
    if "anyOf" in schema:
        return {"anyOf": [_with_any_case(alternative) for alternative in schema["anyOf"]]}
    if schema.get("type") == "string" and "pattern" not in schema:
        words = schema.get("enum") or [schema["const"]]
        return _choice(words, words)
    return schema


class _AsWritten(GenerateJsonSchema):
    """Describes each type as it may be written in wb.yaml."""

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        described = super().generate_inner(schema)
        # A bound that follows a validator is left under pydantic's own name for it.
        for name in _BOUNDS.keys() & described.keys():
            described[_BOUNDS[name]] = described.pop(name)
        if "description" in described:
            described["description"] = " ".join(described["description"].split())
        return described

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        return super().str_schema(schema) | {"type": ["string", "number"]}  # `model: 007` is text

    def int_schema(self, schema: Any) -> JsonSchemaValue:
        return super().int_schema(schema) | {"type": ["integer", "string"], "pattern": _INTEGER}

    def float_schema(self, schema: Any) -> JsonSchemaValue:
        return super().float_schema(schema) | {"type": ["number", "string"], "pattern": _NUMBER}

    def bool_schema(self, schema: Any) -> JsonSchemaValue:
        words = ["true", "false", "yes", "no", "on", "off"]
        return {
            "anyOf": [
                {"type": "boolean"},
                {"enum": [0, 1]},
                {"type": "string", "pattern": _in_any_case(words)},
            ]
        }

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        described = super().function_before_schema(schema)
        validator = schema["function"]["function"]
        if validator is LOWER_CASE.func:
            return _with_any_case(described)
        if validator is EMPTY_IS_MAPPING.func:
            return described | {"type": ["object", "null"]}
        if validator is ONE_IS_LIST.func:
            return {"anyOf": [described, described["items"], {"type": "null"}]}
        return described

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        described = super().model_schema(schema)
        if issubclass(schema["cls"], Reward):
            return {
                "anyOf": [described, _choice(CHECKS, CHECKS), {"type": "string", "pattern": r".\.py:\w+$"}]
            }
        if schema["cls"] is SourceSettings:
            return described | {"type": ["object", "string"]}  # a bare path
        return described | {"type": ["object", "null"]}  # a heading with nothing below it

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        described = super().default_schema(schema)
        if "$ref" in described:  # an editor would insert the whole section, with all its defaults
            described.pop("default", None)
        return described

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> JsonSchemaValue:
    """Return the schema. Rules between several keys are left to `wb config check`."""
    schema = Settings.model_json_schema(schema_generator=_AsWritten)
    keys = schema["properties"]
    names = [*dtypes.DTYPES, "auto"]
    del keys["dtype"]["type"], keys["version"]["type"], keys["version"]["const"]
    keys["dtype"] |= _choice(names, [*names, *(dtype.torch_name for dtype in dtypes.DTYPES.values())])
    keys["version"]["enum"] = [1, "1"]
    keys["stages"]["additionalProperties"] = {"allOf": [{"$ref": "#"}], "properties": {"stages": False}}
    heading = {"title": FILE_NAME, "description": "The settings of a wb project."}
    return {"$schema": "http://json-schema.org/draft-07/schema#"} | schema | heading


def write_schema(root: Path) -> None:
    """Write the schema beside wb.yaml, and name it in that file's first line unless a line names one."""
    text = read_settings_text(root / FILE_NAME)
    write_text(root / SCHEMA_FILE, json.dumps(json_schema(), indent=1) + "\n")
    if _LINK not in text:
        line_end = "\r\n" if "\r\n" in text else "\n"
        write_text(root / FILE_NAME, f"{_LINK}{SCHEMA_FILE}{line_end}{text}")
