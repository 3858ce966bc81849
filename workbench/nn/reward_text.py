"""Turns a conversation into a reward model's input, with that model's own chat template and tokenizer."""

from typing import Any

import numpy as np

from workbench.config.project import Project
from workbench.data.dataset import IGNORED, Example
from workbench.data.rendering import render_chat
from workbench.data.template_kwargs import TemplateKwargs
from workbench.data.turns import Message
from workbench.models.config import model_limits


def max_tokens_of(project: Project, model: str, tokenizer: Any) -> int:
    """Return the longest input that both the model's position embeddings and its tokenizer allow."""
    positions, _ = model_limits(project, model)
    return min(positions or 10**9, tokenizer.model_max_length)


def as_text(
    tokenizer: Any,
    messages: list[Message],
    tools: list[Message] | None = None,
    separator: str = "\n\n",
    kwargs: TemplateKwargs | None = None,
) -> str:
    """Render a conversation with the chat template or, if there is none, with `separator` between turns."""
    if tokenizer.chat_template:
        return render_chat(tokenizer, messages, tools, kwargs=kwargs)
    return separator.join(message["content"] for message in messages)


def encode(tokenizer: Any, texts: list[str], max_tokens: int) -> tuple[list[Example], list[bool]]:
    """Tokenize each text as an example with an empty loss mask, and say which were truncated.

    A text that is too long loses its start, since the completion at its end is what is scored.
    """
    tokenizer.truncation_side = "left"
    template_writes_bos = bool(tokenizer.chat_template)
    encodings = tokenizer(
        texts, add_special_tokens=not template_writes_bos, truncation=True, max_length=max_tokens
    ).encodings
    examples = [Example(np.array(each.ids), np.full(len(each), IGNORED), "", 0) for each in encodings]
    return examples, [bool(each.overflowing) for each in encodings]
