"""A conversation as a reward model reads it: in its own template and tokens, just as it was trained."""

from typing import Any

import numpy as np

from workbench.config.project import Project
from workbench.data.dataset import IGNORED, Example
from workbench.data.turns import Message
from workbench.models.config import model_limits


def max_tokens_of(project: Project, model: str, tokenizer: Any) -> int:
    return min(model_limits(project, model)[0] or 10**9, tokenizer.model_max_length)


def as_text(
    tokenizer: Any, messages: list[Message], tools: list[Message] | None = None, gap: str = "\n\n"
) -> str:
    """`gap` joins the turns where the tokenizer has no template."""
    if tokenizer.chat_template:
        return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
    return gap.join(message["content"] for message in messages)


def encode(tokenizer: Any, texts: list[str], most: int) -> tuple[list[Example], list[bool]]:
    """Each text with no labels, and whether it lost its start."""
    tokenizer.truncation_side = "left"  # the answer matters most
    writes_own_bos = bool(tokenizer.chat_template)
    found = tokenizer(
        texts, add_special_tokens=not writes_own_bos, truncation=True, max_length=most
    ).encodings
    examples = [Example(np.array(x.ids), np.full(len(x), IGNORED), "", 0) for x in found]
    return examples, [bool(x.overflowing) for x in found]
