"""Words pydantic's validation errors for users: the key, its line, the rule, and what was probably meant."""

import re
import reprlib
from collections.abc import Callable, Iterable, Iterator
from difflib import SequenceMatcher
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from workbench.config.document import Key, dotted
from workbench.config.foreign_keys import ADVICE, ANY_OBJECTIVE, EQUIVALENTS
from workbench.config.schema import Settings, section_at, within_stage
from workbench.errors import WorkbenchError, nearest
from workbench.findings import Finding, Place
from workbench.objectives import OBJECTIVES

MAX_ERRORS_SHOWN = 10

# How alike two names must be, by difflib's ratio, for one to count as a typo of the other.
_TYPO_OF_SIBLING = 0.7
_TYPO_OF_OTHER_NAME = 0.85  # stricter, since there are many more candidates

# By the type of pydantic's error, the end of the sentence "VALUE should ...". Its `ctx` fills the braces.
_RULES = {
    "broken_rule": "{rule}",  # raised by `values.should`
    "literal_error": "be {expected}",
    "greater_than": "be greater than {gt}",
    "greater_than_equal": "be greater than or equal to {ge}",
    "less_than": "be less than {lt}",
    "less_than_equal": "be less than or equal to {le}",
    "finite_number": "be a finite number",
    "int_type": "be a valid integer",
    "int_parsing": "be a valid integer",
    "int_parsing_size": "be a smaller integer",
    "int_from_float": "be a valid integer, got a number with a fractional part",
    "float_type": "be a valid number",
    "float_parsing": "be a valid number",
    "bool_type": "be a valid boolean",
    "bool_parsing": "be a valid boolean",
    "string_type": "be a valid string",
    "string_unicode": "be a valid string",
    "string_too_short": "have at least {min_length} character",
    "list_type": "be a valid list",
    "too_short": "have at least {min_length} item",
    "dict_type": "be a valid dictionary",
    "model_type": "be a valid dictionary",
    "invalid-json-value": "be a value that JSON can hold",
}
_ANY_OTHER_RULE = "be a value that this key takes"


def known_keys(section: type[BaseModel] = Settings, prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of every section and setting, in the schema's order."""
    for name, field in section.model_fields.items():
        yield prefix + name
        if isinstance(field.default, BaseModel):
            yield from known_keys(type(field.default), f"{prefix}{name}.")


def leaf_keys() -> list[str]:
    """List the dotted key of every setting, without the sections, in the schema's order."""
    keys = list(known_keys())
    sections = {_section_of(key) for key in keys}
    return [key for key in keys if key not in sections]


def explain(error: ValidationError, values: Any, where: Callable[[Key], Place]) -> WorkbenchError:
    """Turn the failed validation of `values` into an error with one finding for each wrong key."""
    problems_at: dict[Key, list[ErrorDetails]] = {}
    for problem in error.errors():
        problems_at.setdefault(_key_of(problem, values), []).append(problem)
    # If a setting takes text or a list, a bad item in the list also gives "should be text" at the setting
    # itself. So an error is dropped wherever a key inside it has an error too.
    parents = {key[:length] for key in problems_at for length in range(len(key))}
    keys = [key for key in problems_at if key not in parents]

    objective = str(values.get("objective")).strip().lower()
    shown = []
    for key in keys[:MAX_ERRORS_SHOWN]:
        message, fix = _describe(key, problems_at[key], objective)
        shown.append(Finding.at("error", where(key), message, fix))
    if len(keys) == 1:
        return WorkbenchError.of(shown[0])
    # Callers need to know every wrong key, but a suggestion is too slow to work out for thousands.
    not_shown = [Finding.at("error", where(key), "is wrong") for key in keys[MAX_ERRORS_SHOWN:]]
    lines = [f"  {finding.place}: {finding.message}. {finding.fix}".rstrip() for finding in shown]
    return WorkbenchError("\n".join([f"{len(keys)} settings are wrong", *lines]), findings=shown + not_shown)


def _key_of(problem: ErrorDetails, values: Any) -> Key:
    """Return the error's location, without the names of union members that pydantic adds to it."""
    key: list[str | int] = []
    for part in problem["loc"]:
        is_in_mapping = isinstance(values, dict) and part in values
        is_in_list = isinstance(values, list) and isinstance(part, int)
        if is_in_mapping or is_in_list:
            values = values[part]
            key.append(part)
    return tuple(key)


def _describe(key: Key, problems: list[ErrorDetails], objective: str) -> tuple[str, str]:
    """Return the message and the fix for one key. A union has one problem for each of its members."""
    first = problems[0]
    value = first["input"]
    if first["type"] == "extra_forbidden":
        return "unknown key", suggest_key(key, objective)
    if first["type"] == "missing":
        return f"has no {first['loc'][-1]}", "Add it."
    if key == ("version",):
        return f"format {value!r} is not one that this wb reads", "Upgrade wb, or write `version: 1`."
    if within_stage(key) == ("eval",) and isinstance(value, str):
        return "is a section, and not a value", "Name a file in data.eval, or a scorer in eval.metrics."
    if first["type"] == "string_type" and isinstance(value, dict):
        return "should be text, but YAML reads it as a mapping", "Put quotes around text with a { or a colon."
    rules = dict.fromkeys(map(_rule_of, problems))  # in order, and each once
    shown_value = "null" if value is None else reprlib.repr(value)
    match = nearest(str(value), [choice for problem in problems for choice in _choices_of(problem)])
    return f"{shown_value} should {' or '.join(rules)}", f"Did you mean {match}?" if match else ""


def _rule_of(problem: ErrorDetails) -> str:
    context = dict(problem.get("ctx", {}))
    for name, bound in context.items():
        if isinstance(bound, float) and bound.is_integer():
            context[name] = int(bound)  # "greater than 0", not "0.0"
    return _RULES.get(problem["type"], _ANY_OTHER_RULE).format_map(context)


def _choices_of(problem: ErrorDetails) -> list[str]:
    """List what a `Literal` allows. pydantic gives the choices only as one string: `'a', 'b' or 'c'`."""
    if problem["type"] != "literal_error":
        return []
    return re.findall(r"'(\w+)'", problem["ctx"]["expected"])


def suggest_key(key: Key, objective: str = "") -> str:
    """Return the fix for an unknown key, in a project that trains with `objective`.

    The key may be one of wb's in the wrong section, another trainer's name for something, or a typo. A key
    in another section is never suggested merely because its name looks similar.
    """
    section, name = dotted(key[:-1]), str(key[-1])
    if dotted(key) in known_keys():  # written with its dots, as `train.lr: 1`
        return "Nest it: the section on one line, and the key indented below."
    section_type = section_at(key[:-1])
    siblings = list(section_type.model_fields) if section_type else []
    if not siblings or name in siblings:  # `wb config get` was given a key that a plain value lacks
        return f"`wb config get {section}` shows what {section} holds."

    if fix := _fix_for_name(name, section, objective):
        return fix
    if sibling := _typo_of(name, siblings, _TYPO_OF_SIBLING):
        return f"Did you mean {dotted((*key[:-1], sibling))}?"
    meant = _typo_of(name, _other_names_in(section), _TYPO_OF_OTHER_NAME)
    if meant and (fix := _fix_for_name(meant, section, objective)):
        return fix
    return f"The keys here are {', '.join(siblings)}."


def _other_names_in(section: str) -> list[str]:
    """List other trainers' names for the keys of a section. For the top level, list every known name."""
    if not section:
        return [*map(_name_of, known_keys()), *EQUIVALENTS, *ADVICE]
    return [name for name, keys in EQUIVALENTS.items() if section in map(_section_of, keys)]


def _fix_for_name(name: str, section: str, objective: str) -> str | None:
    """Return the fix for a name that is spelt right, but is in the wrong section or is another trainer's."""
    name = name.lower().replace("-", "_")
    if not section and "." in name:  # written with its dots, as `lora.r: 8`
        section, _, name = name.rpartition(".")
    # The section can be part of the meaning: `dropout` under `lora` is PEFT's `lora_dropout`.
    for spelling in (f"{section}_{name}", name):
        keys = [key for key in _keys_called(spelling) if _could_be_meant(key, spelling, section)]
        if keys:
            return f"Did you mean {' or '.join(_most_likely(keys, section, objective))}?"
        if spelling in ADVICE:
            return ADVICE[spelling]
    return None


def _keys_called(name: str) -> list[str]:
    """List the keys that have this name, in wb or in another trainer."""
    keys = [key for key in known_keys() if _name_of(key) == name]
    for equivalent in EQUIVALENTS.get(name, ()):
        if _section_of(equivalent) == ANY_OBJECTIVE:
            in_each = [spec.key(_name_of(equivalent)) for spec in OBJECTIVES.values() if spec.section]
            keys += [key for key in in_each if key in known_keys()]
        else:
            keys.append(equivalent)
    return keys


def _could_be_meant(key: str, name: str, section: str) -> bool:
    """Return whether someone who writes `name` in `section` could mean `key`, which has that name."""
    home = _section_of(key)
    # Other trainers keep all their settings at the top level, or among those of training.
    if section in ("", "train", home):
        return True
    if any(home == spec.section for spec in OBJECTIVES.values()):
        return False
    # A single word, such as `alpha` or `template`, means something else in each section.
    return "_" in name or home in ("", "train")


def _most_likely(keys: list[str], section: str, objective: str) -> list[str]:
    """Keep the keys in `section`, or else those in `train`, or else those of the project's objective."""
    spec = OBJECTIVES.get(objective)
    for preferred in (section, "train", spec.section if spec else None):
        if found := [key for key in keys if _section_of(key) == preferred]:
            return found
    return keys


def _typo_of(name: str, choices: Iterable[str], min_likeness: float) -> str | None:
    match = nearest(name, choices)
    if match and SequenceMatcher(None, match, name.lower()).ratio() >= min_likeness:
        return match
    return None


def _section_of(key: str) -> str:
    return key.rpartition(".")[0]


def _name_of(key: str) -> str:
    return key.rpartition(".")[2]
