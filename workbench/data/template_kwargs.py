"""Checks the variables that `data.chat_template_kwargs`, or a row's column of that name, gives a template.

They reach the template as they are. A string among them is never rendered as Jinja.
"""

from typing import Any

from workbench.config.project import Project
from workbench.data.rows import BadRow
from workbench.data.turns import parse_if_string
from workbench.errors import WorkbenchError

TemplateKwargs = dict[str, Any]
"""Variables of a chat template, such as `{"enable_thinking": False}`."""

SETTING = "data.chat_template_kwargs"
RESERVED_NAMES = frozenset({
    "add_generation_prompt", "chat_template", "continue_final_message", "conversation", "conversations",
    "max_length", "messages", "padding", "return_assistant_tokens_mask", "return_dict", "return_tensors",
    "sanitize_control_tokens", "self", "tokenize", "tokenizer_kwargs", "tools", "truncation",
})  # fmt: skip
"""The names that transformers would take for its own options, or that hold the conversation."""
_SWITCH_WORDS = frozenset({"true", "false", "yes", "no", "on", "off"})


def is_switch_as_text(value: Any) -> bool:
    """Whether a value is text that reads as true or false. To Jinja, even the text "false" is true."""
    return isinstance(value, str) and value.strip().lower() in _SWITCH_WORDS


def of_project(project: Project) -> TemplateKwargs:
    """Return the variables that the settings give to every conversation."""
    try:
        return _checked(project.settings.data.chat_template_kwargs)
    except BadRow as error:
        raise WorkbenchError(error.message, where=project.where(SETTING), fix=error.fix) from None


def of_row(value: Any) -> TemplateKwargs:
    """Read a row's own variables from an object or the JSON of one, or raise `BadRow`."""
    kwargs = None if value == "" else parse_if_string(value, "its chat_template_kwargs")
    if kwargs is None:
        return {}
    if not isinstance(kwargs, dict):
        raise BadRow("its chat_template_kwargs are not an object", 'Write it as {"enable_thinking": false}.')
    # Parquet gives every row the keys of all rows, with null for those that it lacks.
    return _checked({name: value for name, value in kwargs.items() if value is not None})


def _checked(kwargs: TemplateKwargs) -> TemplateKwargs:
    if reserved := sorted(RESERVED_NAMES.intersection(kwargs)):
        message = f"{reserved[0]} cannot be among the chat template's variables, since wb sets it"
        raise BadRow(message, "Take it out.")
    return kwargs
