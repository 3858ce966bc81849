"""OpenAI, ShareGPT and transcript turns, as the messages that chat templates take."""

import json
import re
from decimal import Decimal
from typing import Any

from workbench.data import json_values
from workbench.data.rows import BadRow

Message = dict[str, Any]

ROLES = {
    "system": "system", "developer": "system", "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "model": "assistant", "bot": "assistant",
    "chatgpt": "assistant", "function_call": "assistant", "tool": "tool", "function": "tool",
    "observation": "tool", "function_response": "tool", "ipython": "tool",
}  # fmt: skip
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_PASSED_ON = ("name", "tool_call_id", "weight", *REASONING_KEYS)
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, json_values.WrittenFloat):
        return value.written
    if isinstance(value, bool | int | float | Decimal):
        return str(value).lower()
    found = {dict: "an object", list: "a list", type(None): "missing"}.get(type(value), type(value).__name__)
    raise BadRow(f"{what} is {found}, not text")


def parsed(value: Any, what: str) -> Any:
    """Tables, and several chat formats, hold structures as strings of JSON."""
    try:
        return json_values.parse(value) if isinstance(value, str) else value
    except BadRow as fault:
        raise BadRow(f"{what}: {fault.message}", fault.fix) from None


def messages(turns: Any) -> list[Message]:
    turns = parsed(turns, "the conversation")
    if not isinstance(turns, list) or not turns:
        raise BadRow("the conversation is not a list of turns" if turns else "the conversation is empty")
    return [message(turn, f"turn {number}") for number, turn in enumerate(turns, 1)]


def message(turn: Any, what: str) -> Message:
    if not isinstance(turn, dict):
        raise BadRow(f"{what} is not an object with a role and content")
    turn = {key.lower(): value for key, value in turn.items() if value is not None}
    speaker = str(turn.get("role", turn.get("from", ""))).strip().lower()
    if speaker not in ROLES:
        problem = f"the unknown role {speaker[:40]!r}" if speaker else "no role"
        raise BadRow(f"{what} has {problem}", "The roles are system, user, assistant and tool.")
    content = turn.get("content", turn.get("value"))
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":
        content, calls = "", content
    result: Message = {"role": ROLES[speaker]}
    result["content"] = "" if calls and content is None else _content(content, speaker, what)
    if len(turn) > 2:
        result |= {key: turn[key] for key in _PASSED_ON if key in turn}
        if turn.get("train") is False or turn.get("loss") is False:
            result["weight"] = 0
    if calls:
        if result["role"] != "assistant":
            raise BadRow(f"{what} calls a tool, which only the assistant can")
        result["tool_calls"] = [_call(call, what) for call in _as_list(parsed(calls, f"{what}'s tool call"))]
    if result.get("weight", 1) not in (0, 1):
        raise BadRow(f"{what} has a weight other than 0 or 1")
    return result


def _content(content: Any, speaker: str, what: str) -> str:
    if isinstance(content, str):
        return content
    is_parts = isinstance(content, list) and all(
        isinstance(part, str) or (isinstance(part, dict) and "type" in part) for part in content
    )
    is_text = is_parts and content and all(isinstance(part, dict) and "text" in part for part in content)
    if ROLES[speaker] == "tool" and isinstance(content, dict | list) and not is_text:
        return json.dumps(content, ensure_ascii=False, default=str)
    if not is_parts:
        return as_text(content, f"{what}'s content")
    for part in content:
        if isinstance(part, dict) and part["type"] not in ("text", "input_text", "output_text"):
            raise BadRow(f"{what} has a part of type {str(part['type'])[:40]!r}; only text can be trained")
    return "".join(as_text(p.get("text") if isinstance(p, dict) else p, f"{what}'s text") for p in content)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _function(entry: Any, what: str) -> dict[str, Any]:
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise BadRow(f"{what} has no name")
    return function


def _call(call: Any, what: str) -> Message:
    function = _function(call, f"{what}'s tool call")
    # Templates write arguments as JSON themselves: a string would be quoted twice.
    arguments = function.get("arguments", function.get("parameters"))
    arguments = parsed(arguments or {}, f"the arguments of {what}'s tool call")
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def tools(value: Any) -> list[Message] | None:
    entries = _as_list(parsed(value or [], "the list of tools") or [])
    functions = [_function(entry, "a tool") for entry in entries]
    wrapped = zip(entries, functions, strict=True)
    return [
        entry if "function" in entry else {"type": "function", "function": f} for entry, f in wrapped
    ] or None


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and bool(_SPEAKER.match(value)) and "\n\nAssistant:" in value


def transcript(text: str) -> list[Message]:
    parts = _SPEAKER.split(text)[1:]
    spoken = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": ROLES[speaker.lower()], "content": content} for speaker, content in spoken]
