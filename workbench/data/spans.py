"""Where the answers lie in a rendered conversation.

Searching for an answer's text, or rendering prefixes, goes wrong when a user quotes a header or the template
rewrites earlier turns. So the conversation is rendered again with a mark at the end of each turn's text; the
marks are trusted only if taking them out gives the real rendering back.
"""

import json
import re
from functools import lru_cache

from workbench.data.rows import BadRow
from workbench.data.shapes import Conversation
from workbench.data.template import Template
from workbench.data.turns import Message

# Unicode noncharacters around a turn's index and, for a tool call, the call's.
_MARK = re.compile("\ufdd0([0-9]+(?:,[0-9]+)?)\ufdd1")
_MOST_TURNS_REMEMBERED = 64

Span = tuple[int, int, str]
"""The start and end of an answer, and the token that ends it."""


def _mark(key: object) -> str:
    return f"\ufdd0{key}\ufdd1"


class SpanFinder:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._frame = lru_cache(256)(self._render_frame)

    def render(
        self, side: Conversation, tools: list[Message] | None, prompting: bool
    ) -> tuple[str, list[Span]]:
        template, messages = self._template, side.messages
        places = None
        if not tools and all(len(message) == 2 for message in messages):
            text = template.draft(messages, prompting)
            places = self._fit_frame(messages, text, prompting)
        if places is None:
            if any("tool_calls" in message for message in messages):
                template.call_ending()
            if tools and not template.shows_tools():
                raise template.fault("would drop the tools that the row offers")
            text = template.render(messages, tools, prompting)
            places = self._find_marks(messages, tools, text, prompting)
        return text, [self._span(messages, index, places, text) for index in side.answers]

    def _render_frame(self, roles: tuple[str, ...], prompting: bool) -> list[str] | None:
        """The text around the contents, if the template writes each once and in order."""
        messages = [{"role": role, "content": _mark(index)} for index, role in enumerate(roles)]
        try:
            parts = _MARK.split(self._template.render(messages, None, prompting))
        except BadRow:
            return None
        return parts[::2] if parts[1::2] == [str(index) for index in range(len(roles))] else None

    def _fit_frame(self, messages: list[Message], text: str, prompting: bool) -> list[list[int]] | None:
        """Most rows are just their contents in a fixed frame, which spares them the slow renderings."""
        if len(messages) > _MOST_TURNS_REMEMBERED:
            return None
        frame = self._frame(tuple(message["role"] for message in messages), prompting)
        if frame is None or not text.startswith(frame[0]):
            return None
        places, at = [], len(frame[0])
        for message, after in zip(messages, frame[1:], strict=True):
            content = message["content"]
            if not text.startswith(content + after, at):
                content = content.strip()
                if not text.startswith(content + after, at):
                    return None
            places.append([at + len(content.rstrip())])
            at += len(content) + len(after)
        return places if at == len(text) else None

    def _find_marks(
        self, messages: list[Message], tools: list[Message] | None, text: str, prompting: bool
    ) -> list[list[int]]:
        """For each turn, the places where its text and the names of its tool calls end."""
        marked = [_marked(message, index) for index, message in enumerate(messages)]
        parts = _MARK.split(self._template.render([message for message, _ in marked], tools, prompting))
        found: dict[str, int] = {}
        at = 0
        for literal, key in zip(parts[::2], parts[1::2], strict=False):
            at += len(literal)
            found.setdefault(key, at)
        for index, (message, keys) in enumerate(marked):
            for key in keys:
                if key not in found:
                    what = "a tool call" if "," in key else "the text"
                    raise self._template.fault(f"would drop {what} of turn {index + 1} ({message['role']})")
        if "".join(parts[::2]) != text:
            raise self._template.fault("rewrites this row so that its turns cannot be found")
        return [sorted(found[key] for key in keys) for _, keys in marked]

    def _span(self, messages: list[Message], index: int, places: list[list[int]], text: str) -> Span:
        template, own = self._template, places[index]
        previous = places[index - 1][-1] if index and places[index - 1] else 0
        for header in template.headers(messages[index - 1]["role"] if index else None):
            if (start := text.find(header, previous, own[0])) >= 0:
                start += len(header)
                if not header:
                    start = own[0] - len(text[start : own[0]].lstrip())
                break
        else:
            raise template.fault(f"does not begin the answer in turn {index + 1} as it begins a prompt's")
        following = places[index + 1][0] if index + 1 < len(places) and places[index + 1] else len(text)
        if calls := messages[index].get("tool_calls"):
            ending = template.call_ending()
            quoted = len(ending.findall(json.dumps(calls[-1]["function"], ensure_ascii=False, default=str)))
            stops = list(ending.finditer(text, own[-1], following))[quoted:]
            stop = stops[0] if stops else None
        else:
            stop = template.ending.search(text, own[-1], following)
        if stop is None or (index + 1 < len(messages) and not template.ends_every_answer):
            raise template.fault(f"writes no end-of-turn token after turn {index + 1}")
        return start, stop.end(), stop[0]


def _marked(message: Message, index: int) -> tuple[Message, list[str]]:
    marked, keys, content = dict(message), [], message["content"]
    # Templates test whether these two have any content, so an empty one must stay empty.
    if content.strip() or message["role"] not in ("system", "assistant"):
        end = len(content.rstrip())  # inside the white space, which templates often trim
        marked["content"] = content[:end] + _mark(index) + content[end:]
        keys.append(str(index))
    if "tool_calls" in message:
        marked["tool_calls"] = []
        for number, call in enumerate(message["tool_calls"]):
            keys.append(f"{index},{number}")
            function = call["function"] | {"name": call["function"]["name"] + _mark(keys[-1])}
            marked["tool_calls"].append(call | {"function": function})
    return marked, keys
