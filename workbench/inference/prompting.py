"""How a model was prompted in training, and what it learnt to stop with."""

from contextlib import suppress
from typing import Any

from workbench.data.template import Template
from workbench.data.tokenizer import load_tokenizer, own_tokenizer
from workbench.data.turns import Message
from workbench.errors import WorkbenchError
from workbench.inference.stored_model import StoredModel
from workbench.nn.prompts import chat_prompt, text_prompt


class Prompting:
    def __init__(self, source: StoredModel, plain: bool = False) -> None:
        is_given = source.job or source.project.settings.data.chat_template
        self.tokenizer: Any = (load_tokenizer if is_given else own_tokenizer)(source.project, source.model)
        dataset = source.dataset
        if dataset:
            is_text = all(store.facts["kind"] == "text" for store in dataset.stores)
        elif source.spec:
            is_text = source.spec.data_kind == "text"
        else:
            is_text = not self.tokenizer.chat_template
        self.is_text = plain or is_text
        """Whether it continues plain text, and holds no conversation."""
        self._learnt_stops = dataset.stop_token_ids if dataset else []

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
            return text_prompt(self.tokenizer, messages[-1]["content"])
        try:
            return chat_prompt(self.tokenizer, messages)
        except Exception as error:  # a template can raise anything
            fix = "Leave out --system, or try --plain."
            raise WorkbenchError(f"the chat template fails: {str(error)[:200]}", fix=fix) from None
