"""Turns a user's text into prompt tokens as training does, and joins a prompt with its completion."""

from dataclasses import replace
from typing import Any

import numpy as np

from workbench.data.dataset import IGNORED, Example
from workbench.data.rendering import render_chat
from workbench.data.template_kwargs import TemplateKwargs
from workbench.data.tokenizer import opening_ids
from workbench.data.turns import Message


def _encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def text_prompt(tokenizer: Any, text: str) -> list[int]:
    """Tokenize plain text to be continued. It starts with the tokenizer's BOS, if any, exactly once."""
    ids = _encode(tokenizer, text)
    opening = opening_ids(tokenizer)
    if ids[: len(opening)] == opening:
        return ids
    return opening + ids


def chat_prompt(
    tokenizer: Any,
    messages: list[Message],
    kwargs: TemplateKwargs | None = None,
    tools: list[dict[str, Any]] | None = None,
) -> list[int]:
    """Tokenize a conversation with the chat template, up to where the assistant's next turn begins."""
    text = render_chat(tokenizer, messages, tools, add_generation_prompt=True, kwargs=kwargs)
    return _encode(tokenizer, text)


def with_completion(prompt: Example, tokens: list[int], labels: list[int] | None = None) -> Example:
    """Append a completion to a prompt. Its tokens are the loss mask, but for any that `labels` ignores."""
    return replace(
        prompt,
        input_ids=np.concatenate([prompt.input_ids, tokens]),
        labels=np.concatenate([np.full(len(prompt.input_ids), IGNORED), labels or tokens]),
    )
