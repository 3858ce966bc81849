"""An answer's tokens as text, while they are still being made."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from workbench.inference.prompting import Prompting


@dataclass
class Reply:
    prompt_ids: list[int]
    answer_ids: list[int] = field(default_factory=list)
    """With the stop token, if there was one."""
    answer: str = ""
    ended_by: str = "length"
    """stop, length, context or interrupt."""


class Streamer:
    """`generate` puts the prompt, and then each token."""

    def __init__(
        self, answer: Reply, prompting: Prompting, stops: list[int], show: Callable[[str], None]
    ) -> None:
        self._answer, self._tokenizer, self._stops, self._show = answer, prompting.tokenizer, stops, show
        # Decoded alone, a continuation could lose the space that it begins with.
        self._lead = answer.prompt_ids[-8:] if prompting.is_text else []

    def put(self, tokens: torch.Tensor) -> None:
        if tokens.ndim == 1:
            self._answer.answer_ids.append(int(tokens))
            self._show_up_to(self._text().rstrip("\ufffd"))  # the next token may complete the character

    def end(self) -> None:
        self._show_up_to(self._text())

    def _text(self) -> str:
        said = [token for token in self._answer.answer_ids if token not in self._stops]
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        whole, lead = (self._tokenizer.decode(ids, **options) for ids in (self._lead + said, self._lead))
        return whole[len(lead) :]

    def _show_up_to(self, text: str) -> None:
        if new := text[len(self._answer.answer) :]:
            self._answer.answer += new
            self._show(new)
