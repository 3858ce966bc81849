"""Applies a tokenizer's chat template, for training, sampling and scoring alike."""

from functools import lru_cache
from typing import Any

from workbench.config.sandbox import check_budget
from workbench.data.template_kwargs import TemplateKwargs
from workbench.data.turns import Message

_PROBE = [{"role": "user", "content": "ProbeSaid"}, {"role": "assistant", "content": "ProbeAnswer"}]
_FUNCTION = {"name": "probe", "description": "x", "parameters": {"type": "object", "properties": {}}}
_CALL = {"id": "probe0001", "type": "function", "function": {"name": "probe", "arguments": {"x": "x"}}}
_CALL_AND_RESULT = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "x", "name": "probe", "tool_call_id": "probe0001"},
]
_METERED: list[dict[str, Any]] = [
    {"messages": [*_PROBE, *_PROBE], "add_generation_prompt": False},
    {"messages": _PROBE[:1]},
    {"messages": [{"role": "system", "content": "x"}, _PROBE[0]]},
    {"messages": [_PROBE[0], *_CALL_AND_RESULT], "tools": [{"type": "function", "function": _FUNCTION}]},
]
"""The conversations on which a template has to show that it ends."""


def render_chat(
    tokenizer: Any,
    messages: list[Message],
    tools: list[dict[str, Any]] | None = None,
    add_generation_prompt: bool = False,
    kwargs: TemplateKwargs | None = None,
) -> str:
    """Return the text that `apply_chat_template` gives. Whatever the template raises is passed on."""
    source = tokenizer.get_chat_template(tools=tools)
    _check_that_it_ends(source)
    if takes_only_parts(source):
        messages = _as_parts(messages)
    return tokenizer.apply_chat_template(
        messages, tools=tools, add_generation_prompt=add_generation_prompt, tokenize=False, **(kwargs or {})
    )


@lru_cache(16)
def _check_that_it_ends(source: str) -> None:
    """Raise `sandbox.OverBudgetError` for a template that would hang wb. Rows are too many to meter."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    shared = {
        "bos_token": "",
        "eos_token": "",
        "tools": None,
        "documents": None,
        "add_generation_prompt": True,
    }
    trials = [shared | variables for variables in _METERED]
    check_budget(source, _compile_jinja_template("").environment, trials)


@lru_cache(16)
def takes_only_parts(source: str) -> bool:
    """Tell whether a template writes a turn's text only if it is a list of parts, as some for vision do."""
    return not _writes_contents(source, _PROBE) and _writes_contents(source, _as_parts(_PROBE))


def _as_parts(messages: list[Message]) -> list[Message]:
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


def _writes_contents(source: str, messages: list[Message]) -> bool:
    from transformers.utils.chat_template_utils import _compile_jinja_template

    try:
        text = _compile_jinja_template(source).render(messages=messages, bos_token="", eos_token="")
    except Exception:  # a template can raise anything
        return False
    return all(message["content"] in text for message in _PROBE)
