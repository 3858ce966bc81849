"""Recovers how a model was prompted in training, and which tokens it learnt to stop with."""

from contextlib import suppress
from typing import Any

from workbench.data import template_kwargs
from workbench.data.template import Template
from workbench.data.tokenizer import load_tokenizer, own_tokenizer
from workbench.data.turns import Message
from workbench.errors import WorkbenchError
from workbench.inference.stored_model import StoredModel
from workbench.models.added_tokens import add_tokens
from workbench.nn.prompts import chat_prompt, text_prompt


def _was_trained_on_text(source: StoredModel, tokenizer: Any) -> bool:
    """Go by the run's data if it is still cached, else by its objective, and else by the tokenizer."""
    if source.dataset:
        return all(store.kind == "text" for store in source.dataset.stores)
    if source.spec:
        return source.spec.data_kind == "text"
    return not tokenizer.chat_template


class PromptFormat:
    """A model's tokenizer, chat template and stop tokens."""

    def __init__(self, source: StoredModel, plain: bool = False) -> None:
        """With `plain`, prompts are plain text whatever the model was trained on."""
        self.tokenizer: Any
        if source.job or source.project.settings.data.chat_template:
            self.tokenizer = load_tokenizer(source.project, source.model)  # with the template of training
        else:
            self.tokenizer = own_tokenizer(source.project, source.model)
            add_tokens(self.tokenizer, source.project.settings.data.add_tokens)
        self.is_text = plain or _was_trained_on_text(source, self.tokenizer)
        """Whether the model continues plain text, instead of holding a conversation."""
        self._kwargs = template_kwargs.of_project(source.project)
        self._learnt_stops = source.dataset.stop_token_ids if source.dataset else []

    def stop_token_ids(self) -> list[int]:
        """Return the tokens that ended the run's examples, or else those of the template, or else EOS."""
        if self._learnt_stops:
            return self._learnt_stops
        if not self.is_text:
            with suppress(WorkbenchError):  # a template that training would refuse may still make prompts
                template = Template(self.tokenizer, "the chat template", kwargs=self._kwargs)
                return [template.token_ids[token] for token in template.stops]
        return [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]

    def encode(self, messages: list[Message]) -> list[int]:
        """Return the tokens that a training example with these turns would begin with."""
        if self.is_text:
            return text_prompt(self.tokenizer, messages[-1]["content"])
        try:
            return chat_prompt(self.tokenizer, messages, self._kwargs)
        except Exception as error:  # a template can raise anything
            fix = "Leave out --system, or try --plain."
            raise WorkbenchError(f"the chat template fails: {str(error)[:200]}", fix=fix) from None
