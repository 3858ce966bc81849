"""Converts turns in OpenAI's, ShareGPT's and transcript form into the messages that chat templates take.

Many functions here take `what`, the words for the value in an error: "turn 2", "the prompt".
"""

import json
import re
from decimal import Decimal
from typing import Any

from workbench.data import json_values
from workbench.data.rows import BadRow

Message = dict[str, Any]
"""One turn. It always has a `role` and a string as `content`, and may have `tool_calls` and other keys."""

ROLES = {
    "system": "system", "developer": "system", "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "model": "assistant", "bot": "assistant",
    "chatgpt": "assistant", "function_call": "assistant", "tool": "tool", "function": "tool",
    "observation": "tool", "function_response": "tool", "ipython": "tool",
}  # fmt: skip
"""The role that each speaker's name in a file stands for."""
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# The optional keys of a turn that are copied into its message.
KEPT_KEYS = ("name", "tool_call_id", "weight", *REASONING_KEYS)
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_TRANSCRIPT_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


def as_text(value: Any, what: str) -> str:
    """Return a string, number or boolean as text, spelt as in JSON. Raise `BadRow` for anything else."""
    if isinstance(value, str):
        return value
    if isinstance(value, json_values.WrittenFloat):
        return value.written
    if isinstance(value, bool | int | float | Decimal):
        return str(value).lower()
    type_names = {dict: "an object", list: "a list", type(None): "missing"}
    raise BadRow(f"{what} is {type_names.get(type(value), type(value).__name__)}, not text")


def parse_if_string(value: Any, what: str) -> Any:
    """Parse a string as JSON, which is how tables and several chat formats hold lists and objects."""
    if not isinstance(value, str):
        return value
    try:
        return json_values.parse(value)
    except BadRow as error:
        raise BadRow(f"{what}: {error.message}", error.fix) from None


def read_messages(turns: Any) -> list[Message]:
    """Convert a list of turns, or the JSON of one."""
    turns = parse_if_string(turns, "the conversation")
    if not turns:
        raise BadRow("the conversation is empty")
    if not isinstance(turns, list):
        raise BadRow("the conversation is not a list of turns")
    return [read_message(turn, f"turn {number}") for number, turn in enumerate(turns, 1)]


def read_message(turn: Any, what: str) -> Message:
    """Convert one turn: OpenAI's `role` and `content`, or ShareGPT's `from` and `value`."""
    if not isinstance(turn, dict):
        raise BadRow(f"{what} is not an object with a role and content")
    turn = {key.lower(): value for key, value in turn.items() if value is not None}
    speaker = str(turn.get("role", turn.get("from", ""))).strip().lower()
    if speaker not in ROLES:
        problem = f"the unknown role {speaker[:40]!r}" if speaker else "no role"
        raise BadRow(f"{what} has {problem}", "The roles are system, user, assistant and tool.")
    role = ROLES[speaker]
    content = turn.get("content", turn.get("value"))
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":  # in ShareGPT, the call is the turn's value
        calls = content
        content = ""
    elif calls and content is None:
        content = ""

    message: Message = {"role": role, "content": _read_content(content, role, what)}
    if len(turn) > 2:  # most turns have only a role and content
        message |= {key: turn[key] for key in KEPT_KEYS if key in turn}
        if turn.get("train") is False or turn.get("loss") is False:
            message["weight"] = 0
    if calls:
        if role != "assistant":
            raise BadRow(f"{what} calls a tool, which only the assistant can")
        calls = _as_list(parse_if_string(calls, f"{what}'s tool call"))
        message["tool_calls"] = [_read_tool_call(call, what) for call in calls]
    if message.get("weight", 1) not in (0, 1):
        raise BadRow(f"{what} has a weight other than 0 or 1")
    return message


def _read_content(content: Any, role: str, what: str) -> str:
    """Return a turn's content as one string. It may be a list of parts, or a tool's result as JSON."""
    if isinstance(content, str):
        return content
    is_parts = isinstance(content, list) and all(map(_is_content_part, content))
    if role == "tool" and isinstance(content, dict | list):
        # A tool's result may happen to be a list of strings, or of objects with a `type`.
        is_text_parts = is_parts and all(isinstance(part, dict) and "text" in part for part in content)
        if not content or not is_text_parts:
            return json.dumps(content, ensure_ascii=False, default=str)
    if not is_parts:
        return as_text(content, f"{what}'s content")
    for part in content:
        if isinstance(part, dict) and part["type"] not in _TEXT_PART_TYPES:
            raise BadRow(f"{what} has a part of type {str(part['type'])[:40]!r}; only text can be trained")
    texts = [part.get("text") if isinstance(part, dict) else part for part in content]
    return "".join(as_text(text, f"{what}'s text") for text in texts)


def _is_content_part(part: Any) -> bool:
    return isinstance(part, str) or (isinstance(part, dict) and "type" in part)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _function_of(entry: Any, what: str) -> dict[str, Any]:
    """Return the function of a tool or a tool call, which may be bare or wrapped in {"function": ...}."""
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise BadRow(f"{what} has no name")
    return function


def _read_tool_call(call: Any, what: str) -> dict[str, Any]:
    function = _function_of(call, f"{what}'s tool call")
    arguments = function.get("arguments", function.get("parameters"))
    # Templates write the arguments as JSON themselves, so a string would be quoted twice.
    arguments = parse_if_string(arguments or {}, f"the arguments of {what}'s tool call")
    # The order of the keys reaches the tokens where a template writes the whole call as JSON.
    call_id = {"id": call["id"]} if call.get("id") else {}
    return call_id | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """Convert the tools that a row offers into OpenAI's form. Return None if it offers none."""
    entries = parse_if_string(value, "the list of tools") if value else None
    if not entries:
        return None
    tools = []
    for entry in _as_list(entries):
        function = _function_of(entry, "a tool")
        tools.append(entry if "function" in entry else {"type": "function", "function": function})
    return tools


def is_transcript(value: Any) -> bool:
    """Tell whether `value` is a conversation written as one string of `Human:` and `Assistant:` turns."""
    return isinstance(value, str) and bool(_TRANSCRIPT_SPEAKER.match(value)) and "\n\nAssistant:" in value


def read_transcript(text: str) -> list[Message]:
    """Split a string that passes `is_transcript` into its turns."""
    parts = _TRANSCRIPT_SPEAKER.split(text)[1:]  # speaker, content, speaker, content, ...
    spoken = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": ROLES[speaker.lower()], "content": content} for speaker, content in spoken]
