"""The text that is rewarded: a completion as scorers see it, and a conversation as a reward model's input."""

import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from workbench.config.project import Project
from workbench.data.dataset import IGNORED, Example
from workbench.data.rendering import render_chat
from workbench.data.template_kwargs import TemplateKwargs
from workbench.data.turns import Message
from workbench.models.config import model_limits


class CompletionDecoder:
    """Decodes completions without the tokenizer's special tokens, except those that an answer may hold.

    Those are the tokens of `data.add_tokens`, and tags that have a closing twin, such as `<answer>`.
    Pairs in square brackets stay hidden, since Mistral's mark its turns.
    """

    def __init__(self, tokenizer: Any, added_tokens: Collection[str] = ()) -> None:
        self._tokenizer = tokenizer
        tokens = tokenizer.added_tokens_decoder
        contents = {token.content for token in tokens.values()}
        contents -= {
            tokenizer.bos_token,
            tokenizer.eos_token,
            tokenizer.pad_token,
        }  # <s> and </s> are no tags
        shown = set(added_tokens)
        for closing in contents:
            opening = re.sub(r"^(<\|?)/", r"\1", closing)
            if opening != closing and opening in contents:
                shown |= {opening, closing}
        self._hidden_ids = {
            index for index, token in tokens.items() if token.special and token.content not in shown
        }

    def text(self, ids: Iterable[int]) -> str:
        """Return the text of a completion's tokens."""
        shown = [int(token) for token in ids if token not in self._hidden_ids]
        return str(self._tokenizer.decode(shown, clean_up_tokenization_spaces=False))


def with_reply(messages: list[Message], text: str) -> list[Message]:
    """Add a completion to its prompt's turns. It continues the last turn, if that is the assistant's."""
    if messages and messages[-1]["role"] == "assistant":
        return [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + text}]
    return [*messages, {"role": "assistant", "content": text}]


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
