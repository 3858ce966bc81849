"""pydantic's errors in the user's terms: the key, its line and the nearest right spelling."""

import re
import reprlib
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from workbench.config.document import Key, dotted
from workbench.config.schema import Settings, SourceSettings
from workbench.errors import WorkbenchError, nearest
from workbench.findings import Finding, Place

MOST_SHOWN = 10


def known_keys(model: type[BaseModel] = Settings, prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield prefix + name
        if isinstance(field.default, BaseModel):
            yield from known_keys(type(field.default), f"{prefix}{name}.")


def leaf_keys() -> list[str]:
    keys = list(known_keys())
    return [key for key in keys if not any(other.startswith(f"{key}.") for other in keys)]


def suggest_key(key: Key) -> str:
    section, name = dotted(key[:-1]), str(key[-1])
    keys = list(known_keys())
    if dotted(key) in keys:
        return "Nest it: the section on one line, and the key indented below."
    siblings = [known.rpartition(".")[2] for known in keys if known.rpartition(".")[0] == section]
    siblings = siblings or list(SourceSettings.model_fields)
    by_last_part = {known.rpartition(".")[2]: known for known in reversed(keys)}
    meant = {"learning_rate": "lr", "max_steps": "steps", "num_train_epochs": "epochs"}.get(name, name)
    if meant in by_last_part:
        return f"Did you mean {by_last_part[meant]}?"
    if match := nearest(name, siblings):
        return f"Did you mean {dotted((*key[:-1], match))}?"
    if match := nearest(name, by_last_part):
        return f"Did you mean {by_last_part[match]}?"
    return f"The keys here are {', '.join(siblings)}."


def _key_of(problem: ErrorDetails, values: Any) -> Key:
    """The error's location, less the names of union members that pydantic adds to it."""
    key: list[str | int] = []
    for part in problem["loc"]:
        in_mapping = isinstance(values, dict) and part in values
        if in_mapping or (isinstance(values, list) and isinstance(part, int)):
            values = values[part]
            key.append(part)
    return tuple(key)


def _describe(key: Key, problems: list[ErrorDetails]) -> tuple[str, str]:
    first = problems[0]
    if first["type"] == "extra_forbidden":
        return "unknown key", suggest_key(key)
    if first["type"] == "missing":
        return f"has no {first['loc'][-1]}", "Add it."
    if key == ("version",):
        return (
            f"format {first['input']!r} is not one that this wb reads",
            "Upgrade wb, or write `version: 1`.",
        )
    rules = [re.sub(r"^(Value error, |\w+ )?should ", "", problem["msg"]) for problem in problems]
    rule = " or ".join(dict.fromkeys(re.sub(r" or instance of \w+|, unable to .*", "", x) for x in rules))
    choices = re.findall(r"'(\w+)'", " ".join(str(p.get("ctx", {}).get("expected")) for p in problems))
    match = nearest(str(first["input"]), choices)
    given = "null" if first["input"] is None else reprlib.repr(first["input"])
    return f"{given} should {rule}", f"Did you mean {match}?" if match else ""


def explain(error: ValidationError, values: Any, where: Callable[[Key], Place]) -> WorkbenchError:
    by_key: dict[Key, list[ErrorDetails]] = {}
    for problem in error.errors():
        by_key.setdefault(_key_of(problem, values), []).append(problem)
    # A bad item in a list also fails the other members of its union; the item's own error says more.
    parents = {key[:length] for key in by_key for length in range(len(key))}
    keys = [key for key in by_key if key not in parents]
    found = [Finding.at("error", where(key), *_describe(key, by_key[key])) for key in keys[:MOST_SHOWN]]
    if len(found) == 1:
        return WorkbenchError.of(found[0])
    lines = [f"  {finding.place}: {finding.message}. {finding.fix}".rstrip() for finding in found]
    return WorkbenchError("\n".join([f"{len(keys)} settings are wrong", *lines]), findings=found)
