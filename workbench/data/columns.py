"""Works out which of a row's keys plays which role, and from that what kind of data the row is.

A role is a key of `data.columns`, such as `prompt` or `chosen`. The user may name the column for a role, or
switch the role off with null. The other roles are detected by their usual names. Where that fails,
`suggest_columns` writes the setting for the user to add.
"""

import json
import keyword
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from workbench.data.rows import BadRow
from workbench.objectives import DataKind

USUAL_NAMES = {
    "messages": ["messages", "conversations", "conversation"],
    "prompt": ["instruction", "prompt", "question", "query", "problem"],
    "input": ["input", "context"],
    "response": ["output", "response", "completion", "answer", "solution"],
    "chosen": ["chosen", "preferred_output", "chosen_response"],
    "rejected": ["rejected", "non_preferred_output", "rejected_response", "rejected_messages"],
    "reference": ["reference", "ground_truth", "reference_answer", "reward_model"],
    "system": ["system", "system_prompt"],
    "history": ["history"],
    "tools": ["tools", "functions"],
    "chat_template_kwargs": ["chat_template_kwargs"],
    "text": ["text"],
}
"""For each role, the column names that it is detected by. `labels.py` detects the role `label`."""
_KNOWN_NAMES = {name for names in USUAL_NAMES.values() for name in names}
# If the user names a column for one of these roles, every row must have it. The other roles are optional.
_REQUIRED_ROLES = ("text", "prompt", "response", "messages", "chosen", "rejected")
_PAIR_ROLES = {"chosen", "rejected"}
ANSWER_ROLES = {"response", "reference", "label", *_PAIR_ROLES}
"""The roles that are no part of a prompt."""
# A longer key is shortened in messages. In a table's first row it is more likely data than a name.
_LONGEST_NAME = 40
_JINJA_WORDS = ("row", "self", "true", "false", "none")

KeyPath = tuple[str, ...]
"""A row's key, followed by any keys and list indices below it."""


class Format(NamedTuple):
    """A value of `data.format`, where a source's `columns` would name a column. `formats.py` applies it."""

    template: str


class AmbiguousColumns(BadRow):
    """Two of a row's keys fit the same role."""


@dataclass(frozen=True)
class ColumnMapping:
    """How to read the rows that have one set of keys."""

    kind: DataKind
    paths: dict[str, KeyPath]
    """Where each role's value is in a row."""

    def values(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Pick each role's value out of a row."""
        values = {}
        for role, path in self.paths.items():
            value: Any = fields
            for part in path:
                if isinstance(value, list) and part.isdecimal() and int(part) < len(value):
                    value = value[int(part)]
                elif isinstance(value, dict) and part in value:
                    value = value[part]
                else:
                    raise BadRow(f"has no {'.'.join(path)!r}")
            values[role] = value
        return values


def normalized(name: object) -> str:
    """Return the form in which column names are compared: ` Ground-Truth` becomes `ground_truth`."""
    return re.sub(r"[\s-]+", "_", str(name).strip().strip("\ufeff").casefold())


def count_known_names(names: Iterable[str], columns: dict[Any, Any]) -> int:
    """Count the different `names` that are usual for some role, or that `data.columns` gives."""
    known = _KNOWN_NAMES | {normalized(name) for name in columns.values() if isinstance(name, str)}
    # The names may be cells of data, of any length.
    return len(known.intersection(normalized(name) for name in names if len(name) < 200))


def find_column(name: object, keys: Sequence[str]) -> KeyPath | None:
    """Find what a value of `data.columns` refers to: a key, or else a dotted path such as `answers.0`."""
    for first, *below in ([str(name)], str(name).split(".")):
        if first in keys:
            return first, *below
        for key in keys:
            if normalized(key) == normalized(first):
                return key, *below
    return None


def recognise(keys: Sequence[str], columns: dict[Any, Any], preferred: DataKind) -> ColumnMapping:
    """Decide how to read a row that has these keys, or raise `BadRow`.

    `columns` is the source's `data.columns`. `preferred` is the kind of data that the objective is meant
    for, and settles rows that can be read in several ways: a question with an answer is a conversation to
    imitate, or a prompt with a reference.
    """
    named: dict[str, KeyPath] = {}
    for role, name in columns.items():
        if name is not None and (path := find_column(name, keys)):
            named[role] = path
    for role in _REQUIRED_ROLES:
        if columns.get(role) is not None and role not in named:
            raise BadRow(f"has no {str(columns[role])!r}")

    candidates = {role: [path] for role, path in named.items()}
    unclaimed = [key for key in keys if (key,) not in named.values()]
    for role in USUAL_NAMES.keys() - columns.keys():
        if matches := [(key,) for key in unclaimed if normalized(key) in USUAL_NAMES[role]]:
            candidates[role] = list(matches)
    # Beside an instruction, `input` adds to it. Alone, it is the prompt.
    if "prompt" not in candidates and "prompt" not in columns and "input" in candidates:
        candidates["prompt"] = candidates.pop("input")

    # In ms-swift's pairs, the chosen side is the usual completion: a column, or the last of the messages.
    lacks_chosen = "rejected" in candidates and "chosen" not in candidates | columns
    if lacks_chosen and "response" in candidates and not named.keys() & {"response", "reference"}:
        candidates["chosen"] = candidates.pop("response")

    rejected_is_off = "rejected" in columns and columns["rejected"] is None
    choice = _choose_kind(set(candidates), set(named), preferred, rejected_is_off)
    if choice is None:
        raise BadRow(f"its keys ({list_names(keys)}) are not those of a known shape")
    kind, roles = choice
    if kind == "prompts" and "reference" not in candidates and "response" in candidates:
        candidates["reference"] = candidates["response"]

    paths = {}
    for role in roles:
        if role not in candidates:
            continue
        if len(candidates[role]) > 1:
            alternatives = " or ".join(repr(path[0]) for path in candidates[role])
            raise AmbiguousColumns(f"the {role} could be {alternatives}")
        paths[role] = candidates[role][0]
    # Beside a completion, a reference is only what scorers check against, so it never makes a row bad.
    if kind in ("conversations", "pairs") and [len(path) for path in candidates.get("reference", [])] == [1]:
        paths["reference"] = candidates["reference"][0]
    return ColumnMapping(kind, paths)


def _choose_kind(
    present: set[str], named: set[str], preferred: DataKind, rejected_is_off: bool
) -> tuple[DataKind, list[str]] | None:
    """Return a row's kind and the roles to read from it, or None if it has no known shape.

    `present` are the roles that the row has, and `named` those of them that the user named. What the user
    named outranks what was detected.
    """
    chat_is_named = bool(named & {"prompt", "response", "messages", *_PAIR_ROLES})
    if "text" in named or ("text" in present and preferred == "text" and not chat_is_named):
        return "text", ["text"]

    one_side_is_named = bool(named & {"response", "reference"})
    if "messages" in named and preferred == "conversations":
        one_side_is_named = True
    is_pair = bool(named & _PAIR_ROLES) or (bool(present & _PAIR_ROLES) and not one_side_is_named)

    # Some data sets have a `messages` column that only repeats their prompt and reply.
    prompt_comes_first = is_pair or bool(named & {"prompt", "response"})
    ignores_messages = "prompt" in present and "messages" not in named and prompt_comes_first
    uses_messages = "messages" in present and not ignores_messages
    if uses_messages:
        context = ["system", "messages", "tools", "chat_template_kwargs"]
    else:
        context = ["system", "history", "prompt", "input", "tools", "chat_template_kwargs"]

    if is_pair:
        if "chosen" not in present:
            if "messages" not in present:
                return None
            context = ["system", "messages", "tools", "chat_template_kwargs"]
        if preferred == "prompts":
            return "prompts", [*context, "chosen", "reference"]
        if rejected_is_off:
            return "conversations", [*context, "chosen"]
        if "rejected" not in present:
            return None
        return "pairs", [*context, "chosen", "rejected"]

    if not present & {"messages", "prompt"} and "response" not in named:
        if "text" in present and not chat_is_named:
            return "text", ["text"]
        return None

    has_completion = "response" in present or (uses_messages and "reference" not in present)
    if has_completion and "reference" not in named and preferred != "prompts":
        return "conversations", [*context, "response"]
    return "prompts", [*context, "reference"]


def list_names(names: Iterable[str], limit: int = 20) -> str:
    """Join names for a message, shortening long ones and leaving out those past `limit`."""
    shown = [name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 3] + "..." for name in names]
    if len(shown) > limit:
        shown = [*shown[:limit], "..."]
    return ", ".join(shown)


def suggest_columns(fields: dict[str, Any], is_table: bool) -> str:
    """Write the fix for a row whose columns were not understood, with the row's own keys filled in."""
    name_them = "Name them under `data:` in wb.yaml, as in"
    for key, value in fields.items():
        is_list_of_objects = isinstance(value, list) and bool(value) and isinstance(value[0], dict)
        if not is_list_of_objects:
            continue
        if {"role", "from"} & {normalized(inner_key) for inner_key in value[0]}:
            return f"{name_them} `columns: {{messages: {_as_yaml(key)}}}`."
        if len(value) > 1 and len(fields) < 4:  # a wrapper, such as {"version": 1, "data": [...]}
            return f"If the rows are nested under {_as_yaml(key)}, save that list alone as the file."

    numbered = "`columns: {prompt: 1, response: 2}`" if len(fields) > 1 else "`columns: {text: 1}`"
    if is_table and any(len(key) > _LONGEST_NAME for key in fields):
        return f"If the file has no header, number its columns under `data:` in wb.yaml: {numbered}."

    guesses = _guess_prompt_and_response(list(fields))
    prompt, response = map(_as_yaml, guesses)
    fix = f"{name_them} `columns: {{prompt: {prompt}, response: {response}}}`"
    fix += f", or `columns: {{text: {prompt}}}` for plain text."
    prompt, response = (f"{{{{ {as_variable(name)} }}}}" for name in guesses)
    fix += (
        f' To put text around them, write `format: {{prompt: "Answer: {prompt}", response: "{response}"}}`.'
    )
    if is_table:
        fix += f" If the file has no header, number them: {numbered}."
    return fix


def _guess_prompt_and_response(keys: list[str]) -> list[str]:
    """For each of the two, take a key with a usual name, or else the next unknown key that is no id."""
    unknown = [key for key in keys if normalized(key) not in _KNOWN_NAMES]
    spare = (
        key
        for key in unknown
        if not re.search(r"(^|_)(id|idx|index)$|^column_\d+$|^unnamed:", normalized(key))
    )
    guesses = []
    for role in ("prompt", "response"):
        usual = [key for key in keys if normalized(key) in USUAL_NAMES[role]]
        guesses.append(usual[0] if usual else next(spare, "NAME"))
    return guesses


def as_variable(name: str) -> str:
    """Spell a column as a format reads it."""
    for spelling in (name, normalized(name)):
        if spelling.isidentifier() and not keyword.iskeyword(spelling) and spelling not in _JINJA_WORDS:
            return spelling
    return f"row[{name[:_LONGEST_NAME]!r}]"


def _as_yaml(name: str) -> str:
    """Quote a name unless YAML would read it as that same string."""
    if re.fullmatch(r"[^\W\d]\w*", name) and name.lower() not in ("null", "true", "false"):
        return name
    return json.dumps(name[:_LONGEST_NAME], ensure_ascii=False)
