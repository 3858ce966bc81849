"""What a chat template writes around an answer, found by rendering small conversations with it."""

import json
import re
from contextlib import suppress
from copy import deepcopy
from datetime import date
from functools import cache
from os.path import commonprefix
from typing import Any

from workbench.data.rows import BadRow
from workbench.data.turns import Message
from workbench.errors import WorkbenchError

OTHER_TEMPLATE = "Set data.chat_template to plain or to a Jinja file of your own, or choose another model."

_SAID, _ANSWER, _NEXT = "ProbeSaid", "ProbeAnswer", "ProbeNext"
_TOOL, _CALL_ID, _ARGUMENT, _OFFERED = "probe_tool", "probe0001", "ProbeArgument", "ProbeOffered"
_USER = {"role": "user", "content": _SAID}
_REPLY = {"role": "assistant", "content": _ANSWER}
_MORE = [{"role": "user", "content": _NEXT}, {"role": "assistant", "content": _NEXT}]
_FUNCTION = {"name": _TOOL, "arguments": {"x": _ARGUMENT}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _CALL_ID, "type": "function", "function": _FUNCTION}],
}
_PARAMETERS = {
    "type": "object",
    "properties": {"x": {"type": "string", "description": "x"}},
    "required": ["x"],
}
_TOOLS = [
    {"type": "function", "function": {"name": _TOOL, "description": _OFFERED, "parameters": _PARAMETERS}}
]
_ENDING_IN: dict[str | None, list[Any]] = {
    None: [],
    "system": [{"role": "system", "content": _SAID}],
    "user": [_USER],
    "assistant": [_USER, {"role": "assistant", "content": _SAID}],
    "tool": [_USER, _CALL, {"role": "tool", "content": _SAID, "name": _TOOL, "tool_call_id": _CALL_ID}],
}


class Template:
    def __init__(self, tokenizer: Any, name: str, day: date | None = None) -> None:
        from transformers.utils.chat_template_utils import _compile_jinja_template

        self._tokenizer = tokenizer
        self.name = name
        added = tokenizer.added_tokens_decoder
        self.token_ids = {token.content: index for index, token in added.items() if token.content.strip()}
        self._any_token = _pattern_of(list(self.token_ids))
        self.special = special_tokens(tokenizer)
        self.headers = cache(self._headers)
        self.call_ending = cache(self._call_ending)
        self.shows_tools = cache(lambda: _OFFERED in self.render([_USER], _TOOLS, prompting=True))
        self._joins_arguments = False
        try:
            self._find_endings()
        except BadRow as fault:
            raise WorkbenchError(fault.message, where="data.chat_template", fix=OTHER_TEMPLATE) from None
        self._compiled = _compile_jinja_template(tokenizer.get_chat_template())
        self._compiled.globals = dict(self._compiled.globals)  # a ChainMap is slow to copy for every row
        if day:  # transformers caches what it compiles, so this reaches `render` too
            self._compiled.globals["strftime_now"] = day.strftime
        self._variables = tokenizer.special_tokens_map | {"tools": None, "documents": None}

    def fault(self, problem: str) -> BadRow:
        return BadRow(f"{self.name} {problem}", OTHER_TEMPLATE)

    def render(self, messages: list[Any], tools: list[Message] | None = None, prompting: bool = False) -> str:
        if self._joins_arguments:
            messages = [_with_arguments_as_text(message) for message in messages]
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=prompting, tokenize=False
            )
        except Exception as error:  # a template can raise anything
            line = f" on its line {error.lineno}" if hasattr(error, "lineno") else ""
            raise self.fault(f"fails{line}: {str(error)[:200]}") from None

    def draft(self, messages: list[Message], prompting: bool) -> str:
        """`render` for bare turns, less the copying that takes half its time. Callers check the result."""
        try:
            return self._compiled.render(self._variables, messages=messages, add_generation_prompt=prompting)
        except Exception:  # `render` will say what is wrong
            return ""

    def _find_endings(self) -> None:
        _, found, after_last = self.render([_USER, _REPLY]).partition(_ANSWER)
        if not found:
            raise self.fault("leaves the answer out")
        # Some tokenizers add their end of turn as an ordinary token, and only EOS as a special one.
        first = self._any_token.match(after_last) or self.special.search(after_last)
        if first is None:
            raise self.fault(
                f"ends an answer with {after_last[:40]!r}, which holds none of the tokenizer's special "
                "tokens, so the model would never learn to stop"
            )
        between = ""
        with suppress(BadRow):  # a template for single turns
            between = self.render([_USER, _REPLY, *_MORE]).partition(_ANSWER)[2].partition(_NEXT)[0]
        eos = self._tokenizer.eos_token
        self.stops = [eos if eos and eos in after_last and eos in between else first[0]]
        # An earlier answer may end differently; a lone token there would be the next turn's header.
        earlier = self._any_token.match(between)
        differs = earlier and self.stops[0] not in between and self._any_token.search(between, earlier.end())
        self.ending = _pattern_of([*self.stops, earlier[0]] if earlier and differs else self.stops)
        self.ends_every_answer = bool(self.ending.search(between))

    def _call_ending(self) -> re.Pattern[str]:
        """The token that ends a turn of tool calls."""
        try:
            text = self.render([_USER, _CALL], _TOOLS)
        except BadRow:
            self._joins_arguments = True  # it adds the arguments to a string, so it needs them as one
            text = self.render([_USER, _CALL], _TOOLS)
        _, found, after = text.rpartition(_ARGUMENT)
        if not found:
            raise self.fault("would drop the tool calls")
        own = self.ending.findall(after)[:1] or self.special.findall(after)[-1:]
        self.stops += [token for token in own if token not in self.stops]
        return re.compile(f"{self.ending.pattern}|{_pattern_of(self.stops).pattern}")

    def _headers(self, previous_role: str | None) -> list[str]:
        """What stands between a turn and the answer to it, and so is given, not learnt. Longest first."""
        before, tools = _ENDING_IN[previous_role], _TOOLS if previous_role == "tool" else None

        def gap(messages: list[Any], prompting: bool = False) -> str:
            text = self.render(messages, tools, prompting).partition(_ANSWER)[0]
            return re.split(f"{_SAID}|{_CALL_ID}|{_TOOL}", text)[-1]

        gaps = [gap([*before, _REPLY])]
        with suppress(BadRow):  # a template for single turns
            gaps.append(gap([*before, _REPLY, *_MORE]))
        if before:
            prompt = gap(before, prompting=True)
            # A template that ignores add_generation_prompt still has a header, which is not to be learnt.
            if prompt != gap(before) or not gaps[0].removeprefix(prompt).strip():
                gaps = [commonprefix([prompt, text]) for text in gaps]  # noqa: RUF071 (not paths)
        return sorted({text.lstrip() for text in gaps}, key=len, reverse=True)


def special_tokens(tokenizer: Any) -> re.Pattern[str]:
    return _pattern_of([token.content for token in tokenizer.added_tokens_decoder.values() if token.special])


def _pattern_of(tokens: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _with_arguments_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = deepcopy(message["tool_calls"])
    for call in calls:
        call["function"]["arguments"] = json.dumps(
            call["function"]["arguments"], ensure_ascii=False, default=str
        )
    return message | {"tool_calls": calls}
