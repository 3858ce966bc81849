"""Which of a row's keys plays which role, and so what kind of data it is."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from workbench.data.rows import BadRow

Kind = Literal["text", "conversations", "pairs", "prompts"]

NAMES = {
    "messages": ["messages", "conversations", "conversation"],
    "prompt": ["instruction", "prompt", "question", "query", "problem"],
    "input": ["input", "context"],
    "response": ["output", "response", "completion", "answer", "solution"],
    "chosen": ["chosen", "preferred_output", "chosen_response"],
    "rejected": ["rejected", "non_preferred_output", "rejected_response"],
    "reference": ["reference", "ground_truth", "reference_answer", "reward_model"],
    "system": ["system", "system_prompt"],
    "history": ["history"],
    "tools": ["tools", "functions"],
    "text": ["text"],
}
KNOWN = {name for names in NAMES.values() for name in names}


@dataclass(frozen=True)
class ColumnMapping:
    kind: Kind
    paths: dict[str, tuple[str, ...]]
    """For each role its key, then any keys and list indices below that."""

    def __str__(self) -> str:
        return ", ".join(f"{role}: {'.'.join(path)}" for role, path in self.paths.items())

    def values(self, fields: dict[str, Any]) -> dict[str, Any]:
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


def normal(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().strip("\ufeff").casefold())


def count_known(names: Iterable[str], columns: dict[Any, Any]) -> int:
    known = KNOWN | {normal(name) for name in columns.values() if isinstance(name, str)}
    return len(known.intersection(normal(name) for name in names if len(name) < 200))


def locate(name: object, keys: Sequence[str]) -> tuple[str, ...] | None:
    """The path that a name in `data.columns` stands for: a key, or keys joined with dots."""
    for head, *rest in ([str(name)], str(name).split(".")):
        matches = [head] if head in keys else [key for key in keys if normal(key) == normal(head)]
        if matches:
            return matches[0], *rest
    return None


def recognise(keys: Sequence[str], columns: dict[Any, Any], objective: str) -> ColumnMapping:
    given = {
        role: path for role, name in columns.items() if name is not None and (path := locate(name, keys))
    }
    free = [key for key in keys if (key,) not in given.values()]
    found: dict[str, list[tuple[str, ...]]] = {role: [path] for role, path in given.items()}
    for role in NAMES.keys() - columns.keys():
        if matches := [key for key in free if normal(key) in NAMES[role]]:
            found[role] = [(key,) for key in matches]
    if "prompt" not in found and "prompt" not in columns and "input" in found:
        found["prompt"] = found.pop("input")
    for role in ("text", "prompt", "response", "messages", "chosen", "rejected"):
        if columns.get(role) is not None and role not in given:
            raise BadRow(f"has no {str(columns[role])!r}")
    kind, roles = _choose(set(found), set(given), objective, columns.get("rejected", "") is None)
    if kind is None:
        raise BadRow(f"its keys ({listed(keys)}) are not those of a known shape")
    if kind == "prompts" and "reference" not in found and "response" in found:
        found["reference"] = found["response"]
    for role in roles:
        if len(found.get(role, [])) > 1:
            raise BadRow(f"the {role} could be {' or '.join(repr(path[0]) for path in found[role])}")
    return ColumnMapping(kind, {role: found[role][0] for role in roles if role in found})


def _choose(
    found: set[str], given: set[str], objective: str, no_rejected: bool
) -> tuple[Kind | None, list[str]]:
    """What the user named outranks what was detected."""
    pair = {"chosen", "rejected"}
    chat_given = given & {"prompt", "response", "messages", *pair}
    if "text" in given or ("text" in found and objective == "pretrain" and not chat_given):
        return "text", ["text"]
    asks_for_one_side = given & {"response", "reference"} or ("messages" in given and objective == "sft")
    is_pair = given & pair or (found & pair and not asks_for_one_side)
    # Beside a prompt and a reply, `messages` is only a copy of them.
    by_prompt = "prompt" in found and "messages" not in given and (is_pair or given & {"prompt", "response"})
    opening = ["messages"] if "messages" in found and not by_prompt else ["history", "prompt", "input"]
    context = ["system", *opening, "tools"]
    if is_pair and "chosen" in found and objective in ("ppo", "grpo"):
        return "prompts", [*context, "chosen", "reference"]
    if is_pair and "chosen" in found and no_rejected:
        return "conversations", [*context, "chosen"]
    if is_pair:
        return "pairs" if pair <= found else None, [*context, "chosen", "rejected"]
    if not found & {"messages", "prompt"} and "response" not in given:
        return "text" if "text" in found and not chat_given else None, ["text"]
    has_answer = "response" in found or (opening == ["messages"] and "reference" not in found)
    if has_answer and "reference" not in given and objective not in ("ppo", "grpo"):
        return "conversations", [*context, "response"]
    return "prompts", [*context, "reference"]


def listed(keys: Iterable[str], most: int = 20) -> str:
    names = [key if len(key) <= 40 else key[:37] + "..." for key in keys]
    return ", ".join(names[:most]) + ", ..." * (len(names) > most)
