"""Reads the tool calls that a model writes, and writes their results as its chat template does.

transformers parses a turn by a *response template*, which few tokenizers ship. So several are tried on a call
that the chat template has written, and the first that gives that call back is used.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from os.path import commonprefix
from typing import Any

from workbench.config.project import Project
from workbench.data import json_values
from workbench.data.rows import BadRow
from workbench.data.template import Template
from workbench.data.turns import Message, read_message
from workbench.errors import WorkbenchError

_NAME = "probe_tool"
_ARGUMENTS = {"x": "ProbeArgument"}
_RESULT = "ProbeResult"
_USER_TURN = {"role": "user", "content": "ProbeSaid"}
_PARAMETERS = {
    "type": "object",
    "properties": {"x": {"type": "string", "description": "x"}},
    "required": ["x"],
}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "x", "parameters": _PARAMETERS}}]


def _as_call(name: str, arguments: str) -> dict[str, Any]:
    """Make a response template's `transform`. Only in this form are arguments cast to their types."""
    return {"type": "function", "function": {"name": f"{{{name}}}", "arguments": f"{{{arguments}}}"}}


_GLM_CALLS = {
    "open_pattern": r"<tool_call>(?P<name>[^\s<]*)",
    "close": "</tool_call>",
    "content": "xml-inline",
    "content_args": {
        "tag_pattern": r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
    },
    "transform": _as_call("name", "content"),
}
_MISTRAL_CALLS = {
    "open_pattern": r"\[TOOL_CALLS\](?P<name>[^\[]*)\[ARGS\]",
    "close_pattern": r"(?=\[TOOL_CALLS\])|</s>",
    "content": "json",
    "transform": _as_call("name", "content"),
}


def _json_delimiters(before: str, after: str, ending: str) -> dict[str, str]:
    """Say what opens and closes a call, given the text before and after the probe's JSON."""
    opening = re.escape(before.rpartition("</think>")[2].strip())
    closing = re.split(ending, after)[0].strip()
    # With no pair of tags, only the JSON tells a call from an answer that begins in the same way.
    start = rf"{opening}\s*(?=[\[{{])" if opening else r'(?=(?:\[\s*)?\{\s*"name")'
    if closing:
        return {"open_pattern": opening or start, "close": closing}
    return {"open_pattern": start, "close_pattern": rf"(?=\n{start})|{ending}" if opening else ending}


def _json_calls(written: str, ending: str) -> dict[str, Any] | None:
    """Describe calls that are JSON objects or a list of them, given the probe's call as it is `written`."""
    key = "parameters" if '"parameters"' in written else "arguments"
    for bracket in re.finditer(r"[\[{]", written):
        with suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(written, bracket.start())
            field = {"content": "json", **_json_delimiters(written[: bracket.start()], written[end:], ending)}
            if isinstance(value, list):
                return field | {"transform": _as_call("name", key), "transform_each": True}
            return field | {"transform": _as_call("content.name", f"content.{key}")}
    return None


def _response_templates(tokenizer: Any, written: str, ending: str) -> Iterator[dict[str, Any]]:
    """Yield the tokenizer's own response template, those that transformers knows, and then wb's."""
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS

    yield from filter(None, [tokenizer.response_template, *_RESPONSE_TEMPLATE_FALLBACKS.values()])
    for calls in filter(None, [_json_calls(written, ending), _GLM_CALLS, _MISTRAL_CALLS]):
        yield {
            # Of the prompt, only a thought that it leaves open belongs to the turn.
            "start_anchor_pattern": r"(?=<think>\s*\Z)|(?<!<think>\s*)\Z",
            "fields": {
                "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
                "tool_calls": calls | {"repeats": True},
                "content": {"close_pattern": ending, "content": "text", "repeats": True, "join": ""},
            },
        }


def _call_turn(names: Sequence[str]) -> Message:
    """Make a turn that calls these tools. Only the last call has arguments, to mark the turn's end."""
    calls = [
        {
            "id": f"call{number:05}",  # some templates insist on nine letters and digits
            "type": "function",
            "function": {"name": name, "arguments": _ARGUMENTS if number == len(names) else {}},
        }
        for number, name in enumerate(names, 1)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


class ToolFormat:
    """How one model writes its calls and reads their results.

    Constructing it raises `BadRow` for a chat template with which that cannot be done.
    """

    def __init__(self, tokenizer: Any, template: Template) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._ending = template.tool_call_ending()
        if not template.shows_tools():
            raise template.error("would not tell the model of its tools")
        prompt = template.render([_USER_TURN], _TOOLS, add_generation_prompt=True)
        through_call, after_call = self._around_ending([{"role": "tool", "name": _NAME, "content": _RESULT}])
        if _RESULT not in after_call:
            raise template.error("does not write a tool's result after the call")
        source = tokenizer.get_chat_template(tools=_TOOLS)
        tokens = [token for token in template.token_ids if token in source]
        self._control_tokens = re.compile("|".join([template.special.pattern, *map(re.escape, tokens)]))

        # A generation prompt may open a tag that this turn lacks, and which begins as the turn's own does.
        prefix = re.sub(r"<[^<>\s]*\Z", "", commonprefix([prompt, through_call]))  # noqa: RUF071 (not paths)
        written = through_call[len(prefix) :]
        for self._response_template in _response_templates(tokenizer, written, self._ending.pattern):  # noqa: B020
            with suppress(ValueError):
                calls = self.parse(self._encode(prefix), self._encode(written), _TOOLS).get("tool_calls", [])
                if [call["function"] for call in calls] == [{"name": _NAME, "arguments": _ARGUMENTS}]:
                    return
        fix = "Add a response_template to the model's tokenizer_config.json."
        raise template.error("writes tool calls in a form that transformers cannot parse", fix)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def parse(self, prompt: list[int], tokens: list[int], tools: list[dict[str, Any]]) -> Message:
        """Read a sampled turn, with its stop token, as a message. A malformed call raises `ValueError`."""
        try:
            parsed = self._tokenizer.parse_response(
                tokens, self._response_template, prefix=prompt, tools=tools
            )
            calls = []
            for found in parsed.get("tool_calls") or []:
                calls += found if isinstance(found, list) else [found]
            turn = {"role": "assistant", "content": parsed.get("content") or "", "tool_calls": calls}
            message = read_message(parsed | turn, "the turn")
            # Too deep a value, or half of a surrogate pair, could not be passed on.
            text = json.dumps(message, ensure_ascii=False).encode().decode()
            json_values.parse(text)
        except BadRow as error:
            raise ValueError(error.message) from None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise ValueError(str(error.__cause__ or error)) from None
        message = json.loads(text)
        if not all(isinstance(call["function"]["arguments"], dict) for call in message.get("tool_calls", [])):
            raise ValueError("its arguments are not an object")
        return message

    def _around_ending(self, results: list[Message]) -> tuple[str, str]:
        """Render a made-up call and then `results`. Split the text after the token that ends the call."""
        turn = _call_turn([result["name"] for result in results])
        answers = [
            result | {"tool_call_id": call["id"]}
            for result, call in zip(results, turn["tool_calls"], strict=True)
        ]
        text = self._template.render([_USER_TURN, turn, *answers], _TOOLS, add_generation_prompt=True)
        ending = self._ending.search(text, text.find(_ARGUMENTS["x"]))
        split = ending.end() if ending else len(text)
        return text[:split], text[split:]

    def result_tokens(self, results: list[Message]) -> list[int]:
        """Return what follows a turn of calls: their results, and the opening of the model's next turn."""
        results = [result | {"content": self._as_text(result["content"])} for result in results]
        try:
            before, after = self._around_ending(results)
        except BadRow:  # the template allows one call a turn
            joined = "\n".join(result["content"] for result in results)
            before, after = self._around_ending([results[0] | {"content": joined}])
        # Alone, the text might be tokenized as the start of a document, with a space put before it.
        ending = self._ending.findall(before)[-1]
        tokens = self._encode(ending + after)
        return tokens[tokens.index(self._template.token_ids[ending]) + 1 :]

    def _as_text(self, content: str) -> str:
        """Keep a result from ending its turn or opening another: `<|end|>` becomes `< |end|>`."""
        encodable = content.encode(errors="replace").decode()
        return self._control_tokens.sub(lambda token: f"{token[0][0]} {token[0][1:]}", encodable)


def tool_format_for(project: Project, tokenizer: Any, template: Template) -> ToolFormat:
    """Make the format, or raise an error that points at the setting which names the tools."""
    try:
        return ToolFormat(tokenizer, template)
    except BadRow as error:
        where = project.where(project.settings.spec.key("tools"))
        raise WorkbenchError(error.message, where=where, fix=error.fix) from None
