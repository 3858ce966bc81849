"""Finds where the completions lie in a rendered conversation, which is what the loss mask is made from.

Searching for a completion's text, or rendering prefixes of the conversation, goes wrong when a user quotes a
header or the template rewrites earlier turns. So the conversation is rendered a second time, with a marker at
the end of each turn's content. The markers are trusted only if removing them gives the real text back. A
completion then runs from the end of the header before its marker through the end-of-turn token after it.
"""

import json
import re
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from workbench.data.rows import BadRow
from workbench.data.shapes import ChatSide
from workbench.data.template import Template
from workbench.data.thoughts import reasoning_in
from workbench.data.turns import Message

# A marker is a key between two Unicode noncharacters. The key is a turn's index ("3"), or for a tool call
# the turn's and the call's ("3,0").
_MARKER = re.compile("\ufdd0([0-9]+(?:,[0-9]+)?)\ufdd1")
_MAX_TURNS_IN_FRAME = 64

Anchors = list[list[int]]
"""For each turn, the offsets in the text at which its content and the names of its tool calls end, in
ascending order. An empty turn may have none."""
TextPlace = Literal["in place", "dropped", "moved"]
"""What a template does with the text of a turn that also calls a tool. Gemma 4 moves it behind the tool's
result, and gpt-oss drops it once an answer follows."""


class CompletionSpan(NamedTuple):
    """The characters of a rendered conversation that the model is to write in one turn."""

    start: int
    end: int
    stop: str
    """The end-of-turn token, which closes the span; or empty, if the text ends without one."""
    turn: int
    """The index of the turn."""
    text_is: TextPlace = "in place"


def _marker(key: object) -> str:
    return f"\ufdd0{key}\ufdd1"


class SpanFinder:
    """Renders conversations with one template, and locates their completions."""

    def __init__(self, template: Template, as_prompted: bool, is_scored: bool) -> None:
        """`prompted.PromptedRenderer` explains the two flags."""
        self._template = template
        self._takes_displaced_text = as_prompted
        self._is_scored = is_scored
        self._frame_for = lru_cache(256)(self._render_frame)

    def render(
        self, side: ChatSide, tools: list[dict[str, Any]] | None, add_generation_prompt: bool
    ) -> tuple[str, list[CompletionSpan]]:
        """Return a conversation's text and the span of each trained turn, or raise `BadRow`."""
        template = self._template
        messages = side.messages
        anchors = None
        displaced: dict[int, int | None] = {}
        only_roles_and_contents = not tools and all(len(message) == 2 for message in messages)
        if only_roles_and_contents:
            text = template.render_fast(messages, add_generation_prompt)
            anchors = self._anchors_from_frame(messages, text, add_generation_prompt)
        if anchors is None:
            if any("tool_calls" in message for message in messages):
                template.tool_call_ending()  # this probe also finds out how to pass the arguments
            if tools and not template.shows_tools():
                raise template.error("would drop the tools that the row offers")
            text = template.render(messages, tools, add_generation_prompt)
            anchors, displaced = self._anchors_from_markers(messages, tools, text, add_generation_prompt)

        closing = ""
        if template.ends_with_next_turn and len(messages) - 1 in side.trained_turns:
            closing = template.closing("tool_calls" in messages[-1])
        closed = text + closing
        try:
            spans = [self._span(messages, index, anchors, closed) for index in side.trained_turns]
        except BadRow:
            if moved := [turn + 1 for turn, end in displaced.items() if end is not None]:
                problem = f"moves the text of turn {moved[0]} behind its tool's result, into the next answer"
                raise template.error(problem, "Take that text out of the row.") from None
            raise
        if displaced:
            spans = [self._beside_displaced_text(span, displaced, closed) for span in spans]
        if closing and self._is_scored:  # a reward model reads the text as the template writes it
            return text, [*spans[:-1], spans[-1]._replace(end=len(text), stop="")]
        return closed, spans

    def _render_frame(self, roles: tuple[str, ...], add_generation_prompt: bool) -> list[str] | None:
        """Return the frame for turns with these roles: the texts before, between and after their contents.

        Return None unless the template writes each content once, and in order.
        """
        messages = [{"role": role, "content": _marker(index)} for index, role in enumerate(roles)]
        try:
            parts = _MARKER.split(self._template.render(messages, None, add_generation_prompt))
        except BadRow:
            return None
        texts, keys = parts[::2], parts[1::2]
        return texts if keys == [str(index) for index in range(len(roles))] else None

    def _anchors_from_frame(
        self, messages: list[Message], text: str, add_generation_prompt: bool
    ) -> Anchors | None:
        """Match `text` against the cached frame for its roles. Return None if it does not fit.

        Most rows are just their contents in a fixed frame, so this spares them two slow renderings.
        """
        if len(messages) > _MAX_TURNS_IN_FRAME:
            return None
        frame = self._frame_for(tuple(message["role"] for message in messages), add_generation_prompt)
        if frame is None or not text.startswith(frame[0]):
            return None
        anchors = []
        offset = len(frame[0])
        for message, following in zip(messages, frame[1:], strict=True):
            content = message["content"]
            if not text.startswith(content + following, offset):
                content = content.strip()  # as many templates do
                if not text.startswith(content + following, offset):
                    return None
            anchors.append([offset + len(content.rstrip())])
            offset += len(content) + len(following)
        return anchors if offset == len(text) else None

    def _anchors_from_markers(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None,
        text: str,
        add_generation_prompt: bool,
    ) -> tuple[Anchors, dict[int, int | None]]:
        """Render the conversation again with markers, and return where in `text` they would stand.

        Also return the turns whose text is not beside their tool calls: where it ends, or None if dropped.
        """
        marked = [_with_markers(message, index) for index, message in enumerate(messages)]
        marked_text = self._template.render([message for message, _ in marked], tools, add_generation_prompt)
        parts = _MARKER.split(marked_text)
        texts, found_keys = parts[::2], parts[1::2]
        offsets: dict[str, int] = {}
        offset = 0
        for before, key in zip(texts, found_keys, strict=False):
            offset += len(before)
            offsets.setdefault(key, offset)

        displaced = {}
        for index, (message, keys) in enumerate(marked):
            if "tool_calls" in message and str(index) in keys and self._is_displaced(index, offsets):
                displaced[index] = offsets.get(str(index))
                keys.remove(str(index))
            for key in keys:
                if key not in offsets:
                    what = "a tool call" if "," in key else "the text"
                    raise self._template.error(f"would drop {what} of turn {index + 1} ({message['role']})")
        if "".join(texts) != text:
            raise self._template.error("rewrites this row so that its turns cannot be found")
        return [sorted(offsets[key] for key in keys) for _, keys in marked], displaced

    def _is_displaced(self, index: int, offsets: dict[str, int]) -> bool:
        """Tell whether the text of a turn with tool calls is dropped, or follows the next turn."""
        end = offsets.get(str(index))
        if end is None and not self._template.writes_text_with_calls():
            raise self._template.error(
                f"has no place for text beside a tool call, so it would drop the text of turn {index + 1}",
                "Take that text out of the row.",
            )
        return self._takes_displaced_text and (end is None or end > offsets.get(str(index + 1), end))

    def _beside_displaced_text(
        self, span: CompletionSpan, displaced: dict[int, int | None], text: str
    ) -> CompletionSpan:
        """Mark a span whose own text is displaced, and keep an earlier turn's moved text out of it."""
        for turn, end in displaced.items():
            if turn == span.turn:
                span = span._replace(text_is="dropped" if end is None else "moved")
            elif end is not None and span.start < end < span.end:
                stop = self._template.ending.match(text, end, span.end - 1)
                span = span._replace(start=stop.end() if stop else end)
        return span

    def _span(self, messages: list[Message], index: int, anchors: Anchors, text: str) -> CompletionSpan:
        """Locate the completion in the turn at `index`, searching only between its neighbours' anchors."""
        start = self._find_start(messages, index, anchors, text)
        is_last = index + 1 == len(messages)
        search_end = len(text)
        if not is_last and anchors[index + 1]:
            search_end = anchors[index + 1][0]
        stop = self._find_stop(messages[index], text, anchors[index][-1], search_end)
        if stop is None or not (is_last or self._template.ends_every_completion):
            raise self._template.error(f"writes no end-of-turn token after turn {index + 1}")
        return CompletionSpan(start, stop.end(), stop[0], index)

    def _find_start(self, messages: list[Message], index: int, anchors: Anchors, text: str) -> int:
        """Return the offset just after the header of the turn at `index`."""
        previous_role = None
        search_start = 0
        if index > 0:
            previous_role = messages[index - 1]["role"]
            if anchors[index - 1]:
                search_start = anchors[index - 1][-1]
        search_end = anchors[index][0]
        for header in self._template.headers(previous_role):
            offset = text.find(header, search_start, search_end)
            if offset < 0:
                continue
            if header:
                return offset + len(header)
            # With no header, the completion starts after the white space that follows the previous turn.
            return search_end - len(text[offset:search_end].lstrip())
        if reasoning_in(messages[index]) and self._template.reads("enable_thinking"):
            raise self._template.error(
                f"prompts for an answer without reasoning, which turn {index + 1} has",
                "Set enable_thinking: true in data.chat_template_kwargs, or in the row's own.",
            )
        raise self._template.error(f"does not begin the answer in turn {index + 1} as it begins a prompt's")

    def _find_stop(self, message: Message, text: str, start: int, end: int) -> re.Match[str] | None:
        """Find the token in `text[start:end]` that ends this turn."""
        calls = message.get("tool_calls")
        if not calls:
            return self._template.ending.search(text, start, end)
        # The search starts at the last call's name. Its arguments follow, and may quote the very token.
        ending = self._template.tool_call_ending()
        last_call = json.dumps(calls[-1]["function"], ensure_ascii=False, default=str)
        times_quoted = len(ending.findall(last_call))
        stops = list(ending.finditer(text, start, end))[times_quoted:]
        return stops[0] if stops else None


def _with_markers(message: Message, index: int) -> tuple[Message, list[str]]:
    """Return a copy of a turn with markers after its content and its tool calls' names, and their keys."""
    marked = dict(message)
    keys = []
    content = message["content"]
    # Templates test whether these two roles have any content, so an empty one must stay empty.
    if content.strip() or message["role"] not in ("system", "assistant"):
        end = len(content.rstrip())  # before any trailing white space, which templates often trim
        marked["content"] = content[:end] + _marker(index) + content[end:]
        keys.append(str(index))
    if "tool_calls" in message:
        marked["tool_calls"] = []
        for call_index, call in enumerate(message["tool_calls"]):
            key = f"{index},{call_index}"
            function = call["function"] | {"name": call["function"]["name"] + _marker(key)}
            marked["tool_calls"].append(call | {"function": function})
            keys.append(key)
    return marked, keys
