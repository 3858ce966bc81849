"""Builds a document or a chat from a row's columns, and decides which turns are trained on.

In this module `values` holds a row's value for each role of `columns.USUAL_NAMES` that the row has. A reply
is the value of `response`, `chosen` or `rejected`: a string, one turn, a list of turns or a transcript.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from workbench.data import turns
from workbench.data.rows import BadRow, Passage, checked
from workbench.data.turns import Message, as_text
from workbench.objectives import DataKind


@dataclass(slots=True)
class ChatSide:
    """One sequence of turns, which becomes one sequence of tokens."""

    messages: list[Message]
    trained_turns: list[int]
    """The indices of the assistant's turns that the loss mask covers."""
    is_open: bool = False
    """Whether it is a prompt whose last turn is the start of the completion."""


@dataclass(slots=True)
class Chat:
    """A row that is a conversation, a preference pair or a prompt."""

    sides: list[ChatSide]
    """One side; or for a pair, the chosen and then the rejected one."""
    tools: list[dict[str, Any]] | None
    reference: str | None = None
    """What sampled completions are checked against. A conversation or a pair has one only from a column."""
    template_kwargs: Any = None
    """The row's own variables for the chat template, as the file has them."""
    is_good: bool | None = None
    """What the row's label says of its completion, if the source has labels."""


def shape_row(values: dict[str, Any], kind: DataKind) -> Passage | Chat:
    """Build what a row's values stand for, or raise `BadRow`."""
    if kind == "text":
        return Passage(checked(as_text(values["text"], "the text")))
    chat = _chat(values, kind)
    chat.template_kwargs = values.get("chat_template_kwargs")
    return chat


def _chat(values: dict[str, Any], kind: DataKind) -> Chat:
    prompt = values.get("prompt")
    if isinstance(prompt, dict) and "messages" in prompt:  # OpenAI's form for preference pairs
        values["prompt"] = prompt["messages"]
        values["tools"] = prompt.get("tools", values.get("tools"))
    tools = turns.read_tools(values.get("tools"))

    if kind == "pairs":
        if "chosen" not in values:
            *values["messages"], values["chosen"] = _ending_in_answer(_context(values))
        return Chat(_pair_sides(values), tools, _optional_reference(values))
    if kind == "prompts":
        if "chosen" in values:  # a pair gives its prompt, with the chosen completion as the reference
            *messages, completion = _with_system(_context_and_reply(values, "chosen"), values)
            return _prompt_chat(messages, tools, values.get("reference", completion["content"]))
        messages = _context(values)
        if not messages:
            raise BadRow("has no prompt", "Name its column in data.columns.prompt.")
        return _prompt_chat(_with_system(messages, values), tools, values.get("reference"))
    if "chosen" in values:  # a pair whose rejected side is switched off
        messages = _context_and_reply(values, "chosen")
    elif "response" in values:
        messages = _context_and_reply(values, "response")
    else:
        messages = _context(values)
    return Chat([_side(_with_system(messages, values), first_trained=0)], tools, _optional_reference(values))


def _ending_in_answer(messages: list[Message]) -> list[Message]:
    if len(messages) < 2 or messages[-1]["role"] != "assistant":
        raise BadRow("has a rejected answer, but no chosen one, and its messages do not end in an answer")
    return messages


def add_system_prompt(chat: Chat, system: str) -> None:
    """Give a chat this system prompt, unless it has its own."""
    for side in chat.sides:
        if not any(message["role"] == "system" for message in side.messages):
            side.messages = [{"role": "system", "content": system}, *side.messages]
            side.trained_turns = [index + 1 for index in side.trained_turns]


def _optional_reference(values: dict[str, Any]) -> str | None:
    """Return the reference of a row that also has a completion, if it has one that is a text or a number."""
    with suppress(BadRow):
        if (reference := _reference_text(values.get("reference"))) and reference.strip():
            return checked(reference)
    return None


def _reference_text(reference: Any) -> str | None:
    if isinstance(reference, dict):  # verl's form: {"reward_model": {"ground_truth": ...}}
        reference = reference.get("ground_truth")
    return None if reference is None else as_text(reference, "the reference answer")


def _context(values: dict[str, Any]) -> list[Message]:
    """Return the turns that come before the reply: `messages`, or `history`, `prompt` and `input`."""
    if "messages" in values:
        if turns.is_transcript(values["messages"]):
            return turns.read_transcript(values["messages"])
        return turns.read_messages(values["messages"])
    if "prompt" not in values:
        return []
    prompt = values["prompt"]
    input_text = as_text(values.get("input", ""), "the input")
    if isinstance(prompt, list):
        if input_text:
            fix = "Set data.columns.input: null."
            raise BadRow("has an input beside a prompt that is a list of turns", fix)
        return turns.read_messages(prompt)
    text = "\n\n".join(part for part in (as_text(prompt, "the prompt"), input_text) if part.strip())
    if not text:
        raise BadRow("the prompt is empty")
    return [*_history(values.get("history")), {"role": "user", "content": text}]


def _history(value: Any) -> list[Message]:
    """Convert earlier turns, given as [prompt, completion] pairs or as a list of turns."""
    if not value:
        return []
    history = turns.parse_if_string(value, "the history")
    is_pairs = isinstance(history, list) and all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    )
    if not is_pairs:
        return turns.read_messages(history)
    messages = []
    for prompt, completion in history:
        messages.append({"role": "user", "content": as_text(prompt, "a turn of the history")})
        messages.append({"role": "assistant", "content": as_text(completion, "a turn of the history")})
    return messages


def _with_system(messages: list[Message], values: dict[str, Any]) -> list[Message]:
    """Put the row's system prompt first, unless it is there already."""
    system = as_text(values.get("system", ""), "the system prompt")
    if not system or (messages[0]["role"] == "system" and messages[0]["content"] == system):
        return messages
    return [{"role": "system", "content": system}, *messages]


def _context_and_reply(values: dict[str, Any], role: str) -> list[Message]:
    """Return the row's context, followed by the reply in the column that has this role."""
    prompt = values.get("prompt", "")
    is_side_of_pair = role != "response"
    if _reply_is_whole_transcript(values, role):
        messages = turns.read_transcript(values[role])
    elif is_side_of_pair and turns.is_transcript(prompt) and prompt.rstrip().endswith("Assistant:"):
        # The prompt leaves its last turn open, and the reply begins with the space after the colon.
        messages = turns.read_transcript(prompt)
        messages[-1]["content"] = as_text(values[role], f"the {role} answer").removeprefix(" ")
    else:
        messages = _append_reply(_context(values), values[role], role)
    if len(messages) < 2 or (is_side_of_pair and messages[-1]["role"] != "assistant"):
        raise BadRow(f"the {role} side is not a prompt followed by an answer")
    return messages


def _reply_is_whole_transcript(values: dict[str, Any], role: str) -> bool:
    """Tell a reply that is the whole conversation from a completion that only looks like a transcript."""
    if not turns.is_transcript(values[role]) or "messages" in values:
        return False
    prompt = values.get("prompt")
    if not prompt:
        return True
    return role != "response" and str(prompt).strip() in values[role]


def _append_reply(context: list[Message], reply: Any, role: str) -> list[Message]:
    """Join a context and a reply, without repeating the turns that both of them hold."""
    what = "the response" if role == "response" else f"the {role} answer"
    if isinstance(reply, list):
        reply_turns = turns.read_messages(reply)
    elif isinstance(reply, dict):
        reply_turns = [turns.read_message(reply, what)]
    else:
        reply_turns = [{"role": "assistant", "content": as_text(reply, what)}]
    context_is_complete = bool(context) and context[-1]["role"] == "assistant"

    if reply_turns[0]["role"] not in ("assistant", "tool"):
        # The reply is a whole conversation, which usually repeats the prompt and so replaces it.
        repeated = {turn["content"] for turn in reply_turns}
        left_out = [
            turn for turn in context if turn["role"] != "assistant" and turn["content"] not in repeated
        ]
        if left_out and context_is_complete:  # it carries the conversation on
            return context + reply_turns
        return [turn for turn in left_out if turn["role"] == "system"] + reply_turns
    if not context_is_complete or reply_turns[0]["role"] == "tool":
        return context + reply_turns
    # A column such as `answer` may only repeat the result that the last turn has worked out.
    if role == "response" and len(reply_turns) == 1 and reply_turns[0]["content"] in context[-1]["content"]:
        return context
    fix = "Name the columns to use in data.columns; null switches one off."
    raise BadRow(f"has {what} after a conversation that already ends in an answer", fix)


def _pair_sides(values: dict[str, Any]) -> list[ChatSide]:
    """Return the chosen and the rejected side, each trained from the first turn in which they differ."""
    chosen = _with_system(_context_and_reply(values, "chosen"), values)
    rejected = _with_system(_context_and_reply(values, "rejected"), values)
    last_turn = min(len(chosen), len(rejected)) - 1  # is trained even if the sides are the same
    shared = 0
    while shared < last_turn and chosen[shared] == rejected[shared]:
        shared += 1
    return [_side(chosen, first_trained=shared), _side(rejected, first_trained=shared)]


def as_feedback(chat: Chat) -> list[Chat]:
    """Turn a pair into a good and a bad completion, or a labelled conversation into the one that it judges.

    A label is for all that the assistant does after the user's last turn.
    """
    if len(chat.sides) == 2:
        chosen, rejected = chat.sides
        return [replace(chat, sides=[chosen], is_good=True), replace(chat, sides=[rejected], is_good=False)]
    messages, trained = chat.sides[0].messages, chat.sides[0].trained_turns
    before_last = messages[: max(trained, default=0)]
    asked = max((index for index, turn in enumerate(before_last) if turn["role"] == "user"), default=-1)
    return [replace(chat, sides=[ChatSide(messages, [index for index in trained if index > asked])])]


def _side(messages: list[Message], first_trained: int) -> ChatSide:
    """Train the assistant's turns from the index `first_trained` on, except those with a weight of 0."""
    indices = [
        index for index in range(first_trained, len(messages)) if messages[index]["role"] == "assistant"
    ]
    if not indices:
        raise BadRow("has no assistant turn to learn")
    for index in indices:
        if not messages[index]["content"].strip() and "tool_calls" not in messages[index]:
            which = "the answer" if len(indices) == 1 else f"the answer in turn {index + 1}"
            raise BadRow(f"{which} is empty")
    return ChatSide(messages, [index for index in indices if messages[index].get("weight", 1)])


def _prompt_chat(messages: list[Message], tools: list[dict[str, Any]] | None, reference: Any) -> Chat:
    """Build a prompt to sample from. With no reference, a final assistant's turn is taken off as one."""
    reference = _reference_text(reference)
    if reference is None and len(messages) > 1 and messages[-1]["role"] == "assistant":
        *messages, completion = messages
        reference = completion["content"]
    return Chat([ChatSide(messages, trained_turns=[])], tools, reference)
