"""A row's fields as a document, or as conversations with the turns to learn."""

from dataclasses import dataclass
from typing import Any

from workbench.data import turns
from workbench.data.columns import ColumnMapping
from workbench.data.rows import BadRow, Passage, checked
from workbench.data.turns import Message, as_text


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    answers: list[int]
    """The indices of the turns to learn."""


@dataclass(slots=True)
class Chat:
    sides: list[Conversation]
    """One conversation, or the chosen and the rejected one."""
    tools: list[Message] | None
    reference: str | None = None


def shape(fields: dict[str, Any], layout: ColumnMapping) -> Passage | Chat:
    values = layout.values(fields)
    if layout.kind == "text":
        return Passage(checked(as_text(values["text"], "the text")))
    prompt = values.get("prompt")
    if isinstance(prompt, dict) and "messages" in prompt:  # OpenAI's preference form
        values |= {"prompt": prompt["messages"], "tools": prompt.get("tools", values.get("tools"))}
    tools = turns.tools(values["tools"]) if "tools" in values else None
    if layout.kind == "pairs":
        return Chat(_pair(values), tools)
    if "chosen" in values:
        *asked, answer = chosen = _with_system(_completed(values, "chosen"), values)
        if layout.kind == "prompts":
            return _prompt(asked, tools, values.get("reference", answer["content"]))
        return Chat([_conversation(chosen, 0)], tools)
    if layout.kind == "prompts":
        return _prompt(_with_system(_context(values), values), tools, values.get("reference"))
    messages = _completed(values, "response") if "response" in values else _context(values)
    return Chat([_conversation(_with_system(messages, values), 0)], tools)


def _context(values: dict[str, Any]) -> list[Message]:
    if "messages" in values:
        value = values["messages"]
        return turns.transcript(value) if turns.is_transcript(value) else turns.messages(value)
    if "prompt" not in values:
        return []
    prompt = values["prompt"]
    extra = as_text(values["input"], "the input") if "input" in values else ""
    if isinstance(prompt, list):
        if extra:
            raise BadRow(
                "has an input beside a prompt that is a list of turns", "Set data.columns.input: null."
            )
        return turns.messages(prompt)
    text = "\n\n".join(part for part in (as_text(prompt, "the prompt"), extra) if part.strip())
    if not text:
        raise BadRow("the prompt is empty")
    return [*_history(values.get("history")), {"role": "user", "content": text}]


def _history(value: Any) -> list[Message]:
    history = turns.parsed(value, "the history") if value else []
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    ):
        return turns.messages(history)
    return [
        {"role": role, "content": as_text(text, "a turn of the history")}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _with_system(messages: list[Message], values: dict[str, Any]) -> list[Message]:
    system = as_text(values["system"], "the system prompt") if "system" in values else ""
    if not system or (messages[0]["role"], messages[0]["content"]) == ("system", system):
        return messages
    return [{"role": "system", "content": system}, *messages]


def _completed(values: dict[str, Any], role: str) -> list[Message]:
    """The row's prompt, followed by the reply that has this role."""
    prompt, reply = values.get("prompt", ""), values[role]
    # Text like a transcript is an answer like any other, unless it holds the row's prompt.
    if (
        turns.is_transcript(reply)
        and "messages" not in values
        and (not prompt or (role != "response" and str(prompt).strip() in reply))
    ):
        messages = turns.transcript(reply)
    elif role != "response" and turns.is_transcript(prompt) and prompt.rstrip().endswith("Assistant:"):
        messages = turns.transcript(prompt)
        messages[-1]["content"] = as_text(reply, f"the {role} answer").removeprefix(" ")
    else:
        messages = _answered(_context(values), reply, role)
    if len(messages) < 2 or (role != "response" and messages[-1]["role"] != "assistant"):
        raise BadRow(f"the {role} side is not a prompt followed by an answer")
    return messages


def _answered(context: list[Message], reply: Any, role: str) -> list[Message]:
    what = "the response" if role == "response" else f"the {role} answer"
    if isinstance(reply, list | dict):
        ending = turns.messages(reply) if isinstance(reply, list) else [turns.message(reply, what)]
    else:
        ending = [{"role": "assistant", "content": as_text(reply, what)}]
    is_answered = bool(context) and context[-1]["role"] == "assistant"
    if ending[0]["role"] not in ("assistant", "tool"):
        # The reply is a whole conversation, which usually repeats the prompt.
        said = {turn["content"] for turn in ending}
        missing = [turn for turn in context if turn["role"] != "assistant" and turn["content"] not in said]
        return (
            context if missing and is_answered else [t for t in missing if t["role"] == "system"]
        ) + ending
    if not is_answered or ending[0]["role"] == "tool":
        return context + ending
    if role == "response" and len(ending) == 1 and ending[0]["content"] in context[-1]["content"]:
        return context
    fix = "Name the columns to use in data.columns; null switches one off."
    raise BadRow(f"has {what} after a conversation that already ends in an answer", fix)


def _pair(values: dict[str, Any]) -> list[Conversation]:
    sides = [_with_system(_completed(values, role), values) for role in ("chosen", "rejected")]
    shared = 0
    while shared < min(map(len, sides)) - 1 and sides[0][shared] == sides[1][shared]:
        shared += 1
    return [_conversation(messages, shared) for messages in sides]


def _conversation(messages: list[Message], start: int) -> Conversation:
    answers = [index for index in range(start, len(messages)) if messages[index]["role"] == "assistant"]
    if not answers:
        raise BadRow("has no assistant turn to learn")
    for index in answers:
        if not messages[index]["content"].strip() and "tool_calls" not in messages[index]:
            raise BadRow(
                "the answer is empty" if len(answers) == 1 else f"the answer in turn {index + 1} is empty"
            )
    return Conversation(messages, [index for index in answers if messages[index].get("weight", 1)])


def _prompt(messages: list[Message], tools: list[Message] | None, reference: Any) -> Chat:
    if isinstance(reference, dict):  # verl keeps it under reward_model
        reference = reference.get("ground_truth")
    if messages[-1]["role"] == "assistant" and len(messages) > 1 and reference is None:
        *messages, answer = messages
        reference = answer["content"]
    reference = None if reference is None else as_text(reference, "the reference answer")
    return Chat([Conversation(messages, [])], tools, reference)
