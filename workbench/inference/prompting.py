"""How a model was prompted in training, and what it learnt to stop with."""

from contextlib import suppress
from typing import Any

from workbench.data.template import Template
from workbench.data.tokenizer import load_tokenizer, opening_ids, own_tokenizer
from workbench.data.turns import Message
from workbench.errors import WorkbenchError
from workbench.inference.stored_model import StoredModel


class Prompting:
    def __init__(self, source: StoredModel, plain: bool = False) -> None:
        is_given = source.job or source.project.settings.data.chat_template
        self.tokenizer: Any = (load_tokenizer if is_given else own_tokenizer)(source.project, source.model)
        dataset = source.dataset
        if dataset:
            is_text = all(store.facts["kind"] == "text" for store in dataset.stores)
        elif source.objective:
            is_text = source.objective == "pretrain"
        else:
            is_text = not self.tokenizer.chat_template
        self.is_text = plain or is_text
        """Whether it continues plain text, and holds no conversation."""
        self._learnt_stops = dataset.stop_token_ids if dataset else []
        self._opening = opening_ids(self.tokenizer)

    def stops(self) -> list[int]:
        if self._learnt_stops:
            return self._learnt_stops
        if not self.is_text:
            with suppress(WorkbenchError):  # a template that cannot be trained with may still prompt
                template = Template(self.tokenizer, "the chat template")
                return [template.token_ids[token] for token in template.stops]
        return [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]

    def ids(self, messages: list[Message]) -> list[int]:
        """What an example with these turns would begin with."""
        if self.is_text:
            ids = self._encode(messages[-1]["content"])
            return ids if ids[: len(self._opening)] == self._opening else self._opening + ids
        try:
            text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template can raise anything
            fix = "Leave out --system, or try --plain."
            raise WorkbenchError(f"the chat template fails: {str(error)[:200]}", fix=fix) from None
        return self._encode(text)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
