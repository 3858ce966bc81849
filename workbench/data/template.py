"""Renders chats with a chat template, and finds out what the template writes around a completion.

Templates do not declare their headers or end-of-turn tokens. `Template` learns them by rendering small probe
conversations, whose contents are made-up words that can be found again in the output.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from copy import copy, deepcopy
from datetime import date
from functools import cache
from os.path import commonprefix
from typing import Any

from jinja2 import nodes

from workbench.data.rendering import render_chat, takes_only_parts
from workbench.data.rows import BadRow
from workbench.data.template_kwargs import TemplateKwargs
from workbench.data.turns import Message
from workbench.errors import WorkbenchError

_USE_ANOTHER_TEMPLATE = (
    "Set data.chat_template to plain or to a Jinja file of your own, or choose another model."
)

# The made-up words.
_BEFORE = "ProbeSaid"  # the content of the turn before the completion
_COMPLETION = "ProbeAnswer"
_AFTER = "ProbeNext"  # the content of the turns after it
_TOOL_NAME = "probe_tool"
_TOOL_DESCRIPTION = "ProbeOffered"
_CALL_ID = "probe0001"  # some templates insist on nine letters and digits
_ARGUMENT = "ProbeArgument"

# The turns that the probe conversations are made of.
_USER_TURN = {"role": "user", "content": _BEFORE}
_COMPLETION_TURN = {"role": "assistant", "content": _COMPLETION}
_LATER_TURNS = [{"role": "user", "content": _AFTER}, {"role": "assistant", "content": _AFTER}]
_CALL_TURN = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"id": _CALL_ID, "type": "function", "function": {"name": _TOOL_NAME, "arguments": {"x": _ARGUMENT}}}
    ],
}
_RESULT_TURN = {"role": "tool", "content": _BEFORE, "name": _TOOL_NAME, "tool_call_id": _CALL_ID}
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": _TOOL_NAME,
            "description": _TOOL_DESCRIPTION,
            "parameters": {
                "type": "object",
                "properties": {"x": {"type": "string", "description": "x"}},
                "required": ["x"],
            },
        },
    }
]
_CONTEXT_ENDING_IN: dict[str | None, list[Any]] = {
    None: [],
    "system": [{"role": "system", "content": _BEFORE}],
    "user": [_USER_TURN],
    "assistant": [_USER_TURN, {"role": "assistant", "content": _BEFORE}],
    "tool": [_USER_TURN, _CALL_TURN, _RESULT_TURN],
}


class Template:
    """A tokenizer's chat template, with what probing has shown about it.

    Constructing it raises `WorkbenchError` for a template that a model could not learn to stop with.
    """

    token_ids: dict[str, int]
    """The id of each token that was added to the vocabulary, special or not."""
    special: re.Pattern[str]
    """Matches any special token."""
    stops: list[str]
    """The tokens that generation should stop at. `tool_call_ending` may add one."""
    ending: re.Pattern[str]
    """Matches the token that ends an assistant's turn, whether that turn is the last or an earlier one."""
    ends_every_completion: bool
    """False for a template that writes such a token only at the end of the conversation."""
    ends_with_next_turn: bool
    """True for a template, such as GLM's, in which the token that opens a turn ends the one before it."""
    sought: re.Pattern[str]
    """Matches the tags and phrases that the template may look for in a turn's content."""
    kwargs: TemplateKwargs
    """The variables that every rendering is given."""

    def __init__(
        self, tokenizer: Any, name: str, day: date | None = None, kwargs: TemplateKwargs | None = None
    ) -> None:
        """`name` is what messages call the template. `day` is the date for a template that writes one."""
        from transformers.utils.chat_template_utils import _compile_jinja_template

        self._tokenizer = tokenizer
        self.name = name
        added = tokenizer.added_tokens_decoder
        self.token_ids = {token.content: index for index, token in added.items() if token.content.strip()}
        self._any_added_token = _any_of(list(self.token_ids))
        self.special = special_token_pattern(tokenizer)
        try:
            self._set_kwargs(kwargs or {})
        except BadRow as error:
            raise WorkbenchError(error.message, where="data.chat_template", fix=error.fix) from None
        source = tokenizer.get_chat_template()
        self._takes_only_parts = takes_only_parts(source)
        self._compiled = _compile_jinja_template(source)
        self._compiled.globals = dict(self._compiled.globals)  # a ChainMap is slow to copy for every row
        if day:  # transformers caches what it compiles, so this reaches `render` too
            self._compiled.globals["strftime_now"] = day.strftime
        syntax = self._compiled.environment.parse(source)
        self._names = {name.name for name in syntax.find_all(nodes.Name)}
        self._constants = {constant.value for constant in syntax.find_all(nodes.Const)}
        self.sought = _any_of(_sought_texts(syntax))

    def with_kwargs(self, kwargs: TemplateKwargs) -> "Template":
        """Return the template with a row's variables on top of its own, or raise `BadRow`."""
        varied = copy(self)
        varied._set_kwargs(self.kwargs | kwargs)
        return varied

    def reads(self, variable: str) -> bool:
        """Tell whether the template mentions a variable."""
        return variable in self._names

    def knows_value(self, text: str) -> bool:
        """Tell whether the template has this text as a constant, as in `mode == "off"`."""
        return text in self._constants

    def _set_kwargs(self, kwargs: TemplateKwargs) -> None:
        """Take these variables, and probe afresh, since they may change any header or ending."""
        self.kwargs = kwargs
        self._variables = self._tokenizer.special_tokens_map | {"tools": None, "documents": None} | kwargs
        # These probes run when a row first needs them, so that a template with no tools serves other rows.
        self.headers = cache(self._probe_headers)
        self.tool_call_ending = cache(self._probe_tool_call_ending)
        self.shows_tools = cache(self._probe_shows_tools)
        self.writes_text_with_calls = cache(self._probe_text_with_calls)
        self.has_generation_prompt = cache(self._probe_generation_prompt)
        self.closing = cache(self._probe_closing)
        self._needs_arguments_as_text = False
        self._probe_endings()

    def error(self, problem: str, other_fix: str = "") -> BadRow:
        """Make the error for a row that this template cannot hold. `problem` follows the template's name."""
        return BadRow(f"{self.name} {problem}", f"{other_fix} {_USE_ANOTHER_TEMPLATE}".lstrip())

    def render(
        self,
        messages: list[Any],
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
    ) -> str:
        """Return the text that `apply_chat_template` gives, or raise `BadRow`."""
        if self._needs_arguments_as_text:
            messages = [_with_arguments_as_text(message) for message in messages]
        kwargs = self.kwargs | {"continue_final_message": True} if continue_final_message else self.kwargs
        try:
            return render_chat(self._tokenizer, messages, tools, add_generation_prompt, kwargs)
        except Exception as error:  # a template can raise anything
            line = f" on its line {error.lineno}" if hasattr(error, "lineno") else ""
            raise self.error(f"fails{line}: {str(error)[:200]}") from None

    def render_fast(self, messages: list[Message], add_generation_prompt: bool) -> str:
        """Render turns that have only a role and content, or return "" if the template fails.

        This skips the copying that takes half the time of `render`. The caller has to check the result.
        """
        if self._takes_only_parts:
            return ""
        try:
            return self._compiled.render(
                self._variables, messages=messages, add_generation_prompt=add_generation_prompt
            )
        except Exception:  # `render` will say what is wrong
            return ""

    def _probe_endings(self) -> None:
        """Set `stops`, `ending`, `ends_every_completion` and `ends_with_next_turn`."""
        _, found, after_last = self.render([_USER_TURN, _COMPLETION_TURN]).partition(_COMPLETION)
        if not found:
            raise self.error("leaves the answer out")
        between_turns = ""  # what separates a completion from the next turn's content
        with suppress(BadRow):  # the template may take single turns only
            text = self.render([_USER_TURN, _COMPLETION_TURN, *_LATER_TURNS])
            between_turns = text.partition(_COMPLETION)[2].partition(_AFTER)[0]

        # Some tokenizers add their end of turn as an ordinary token, and only EOS as a special one.
        first_token = self._any_added_token.match(after_last) or self.special.search(after_last)
        self.ends_with_next_turn = first_token is None and not after_last.strip()
        if self.ends_with_next_turn:
            first_token = self._any_added_token.match(between_turns.lstrip())
        if first_token is None:
            raise self.error(
                f"ends an answer with {after_last[:40]!r}, which holds none of the tokenizer's special "
                "tokens, so the model would never learn to stop"
            )

        eos = self._tokenizer.eos_token
        eos_ends_every_turn = eos and eos in after_last and eos in between_turns
        stop = eos if eos_ends_every_turn else first_token[0]
        self.stops = [stop]

        # An earlier completion may end with another token than the last one does. A second token must then
        # follow it, since a lone token between the turns is the next turn's header.
        endings = [stop]
        earlier = self._any_added_token.match(between_turns)
        if earlier and stop not in between_turns:
            next_header = self._any_added_token.search(between_turns, earlier.end())
            if next_header:
                endings.append(earlier[0])
        self.ending = _any_of(endings)
        self.ends_every_completion = bool(self.ending.search(between_turns))

    def _probe_closing(self, calls_tools: bool) -> str:
        """Under `ends_with_next_turn`, return what has to follow a last completion to end it."""
        turn, following = (_CALL_TURN, _RESULT_TURN) if calls_tools else (_COMPLETION_TURN, _LATER_TURNS[0])
        tools, word = (_TOOLS, _ARGUMENT) if calls_tools else (None, _COMPLETION)
        as_last = self.render([_USER_TURN, turn], tools).rpartition(word)[2]
        added = self.render([_USER_TURN, turn, following], tools).rpartition(word)[2].removeprefix(as_last)
        token = self._any_added_token.search(added)
        return added[: token.end()] if token and not added[: token.start()].strip() else ""

    def _probe_generation_prompt(self) -> bool:
        """Tell whether the template heeds `add_generation_prompt`."""
        return self.render([_USER_TURN], add_generation_prompt=True) != self.render([_USER_TURN])

    def _probe_text_with_calls(self) -> bool:
        """Tell whether the template writes the text of a last turn that also calls a tool."""
        try:
            return _COMPLETION in self.render([_USER_TURN, _CALL_TURN | _COMPLETION_TURN], _TOOLS)
        except BadRow:
            return False

    def _probe_shows_tools(self) -> bool:
        """Tell whether the template writes out the tools that a row offers."""
        return _TOOL_DESCRIPTION in self.render([_USER_TURN], _TOOLS, add_generation_prompt=True)

    def _probe_tool_call_ending(self) -> re.Pattern[str]:
        """Return a pattern for the token that ends a turn of tool calls, and add that token to `stops`."""
        try:
            text = self.render([_USER_TURN, _CALL_TURN], _TOOLS)
        except BadRow:  # it may be concatenating the arguments with a string
            self._needs_arguments_as_text = True
            text = self.render([_USER_TURN, _CALL_TURN], _TOOLS)
        _, found, after_call = text.rpartition(_ARGUMENT)
        if not found:
            raise self.error("would drop the tool calls")
        # The usual ending, or else the last special token, such as Llama 3's <|eom_id|>.
        call_stops = self.ending.findall(after_call)[:1] or self.special.findall(after_call)[-1:]
        if self.ends_with_next_turn:
            call_stops = self._any_added_token.findall(self.closing(True))
        self.stops += [token for token in call_stops if token not in self.stops]
        return re.compile(f"{self.ending.pattern}|{_any_of(self.stops).pattern}")

    def _probe_headers(self, previous_role: str | None) -> list[str]:
        """List the headers that can stand between a turn of this role and a completion, longest first.

        A header is given to the model when it generates, so it stays outside the loss mask. The last
        completion may have another header than the earlier ones.
        """
        context = _CONTEXT_ENDING_IN[previous_role]
        tools = _TOOLS if previous_role == "tool" else None

        def after_context(messages: list[Any], add_generation_prompt: bool = False) -> str:
            """Return what is written from the context's last made-up word up to the completion, if any."""
            text = self.render(messages, tools, add_generation_prompt).partition(_COMPLETION)[0]
            return re.split(f"{_BEFORE}|{_CALL_ID}|{_TOOL_NAME}", text)[-1]

        headers = [after_context([*context, _COMPLETION_TURN])]
        with suppress(BadRow):  # the template may take single turns only
            headers.append(after_context([*context, _COMPLETION_TURN, *_LATER_TURNS]))
        if context:
            # The model has to write whatever follows the generation prompt, such as an empty think block.
            # But a template that ignores add_generation_prompt still has a header, which is kept whole.
            prompt = after_context(context, add_generation_prompt=True)
            has_generation_prompt = prompt != after_context(context)
            if has_generation_prompt or not headers[0].removeprefix(prompt).strip():
                headers = [commonprefix([prompt, header]) for header in headers]  # noqa: RUF071 (not paths)
        return sorted({header.lstrip() for header in headers}, key=len, reverse=True)


def special_token_pattern(tokenizer: Any, without: Sequence[str] = ()) -> re.Pattern[str]:
    """Return a pattern that matches the text of any of the tokenizer's special tokens but those named."""
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return _any_of([token for token in special if token not in without])


def _any_of(tokens: list[str]) -> re.Pattern[str]:
    """Return a pattern that matches the longest of `tokens`, or nothing at all if there are none."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _sought_texts(syntax: nodes.Template) -> list[str]:
    """List the texts that a template compares with, passes to a method or keeps in a variable.

    Single words are left out: they are roles and the names of keys.
    """
    operands: list[nodes.Node] = [assignment.node for assignment in syntax.find_all(nodes.Assign)]
    for comparison in syntax.find_all(nodes.Compare):
        operands += [comparison.expr, *(operand.expr for operand in comparison.ops)]
    for call in syntax.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr):
            operands += call.args
    constants = [operand.value for operand in operands if isinstance(operand, nodes.Const)]
    texts = {constant.strip() for constant in constants if isinstance(constant, str)}
    return [text for text in texts | {"<think>", "</think>"} if len(text) > 2 and not text.isidentifier()]


def _with_arguments_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = deepcopy(message["tool_calls"])
    for call in calls:
        function = call["function"]
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False, default=str)
    return message | {"tool_calls": calls}
