"""Gathers what an export knows about its model besides the weights: all that a server must be told."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from workbench.data import template_kwargs
from workbench.data.dataset import Dataset, Example
from workbench.data.prepare import examine
from workbench.errors import WorkbenchError
from workbench.inference.prompting import PromptFormat
from workbench.inference.stored_model import StoredModel
from workbench.models.adapters import adapter_config, base_of
from workbench.models.config import model_limits
from workbench.models.recorded import starting_model


@dataclass(frozen=True)
class ExportRecord:
    """What the steps of an export know about the model that they write."""

    source: StoredModel
    """What is exported. Its `run`, `job` and `dataset` are None if wb did not train it."""
    prompt_format: PromptFormat
    """The tokenizer, with the chat template of training."""
    base: str | None
    """The folder or Hugging Face name that training began from. None if it is unknown or gone."""
    stop_token_ids: list[int]
    """The tokens that the model learnt to stop with. A written folder adds those that its source had."""
    context_length: int | None
    """How many positions the model has. None if it has no limit."""
    system_prompt: str | None
    """The system prompt that every training row has, or else `data.system`."""
    template_kwargs: dict[str, Any]
    """The chat template's variables in training, from `data.chat_template_kwargs`."""
    dataset: Dataset | None = None
    """What the run was trained on, if it is still cached or could be read again."""

    @property
    def origin(self) -> str | None:
        """The run's base, whose files the export follows, unless it has been written to since the launch.

        The run's own model/ would not do: an earlier wb saved it in the spelling of transformers 5.
        """
        run = self.source.run
        if not (run and self.source.job and self.base):
            return None
        if not os.path.isdir(self.base):
            return self.base
        launched = run.attempts()[0].job.stat().st_mtime
        is_as_it_was = all(path.stat().st_mtime <= launched for path in Path(self.base).glob("*.json"))
        return self.base if is_as_it_was else None


def _base(source: StoredModel) -> str | None:
    if source.job:
        with suppress(WorkbenchError):  # a finished run can be exported without it
            return starting_model(source.project, source.job)
    if adapter_config(source.model):
        return base_of(source.model)
    if source.checkpoint and not source.job:
        return source.model
    return None


def _training_data(source: StoredModel) -> Dataset | None:
    """Return the run's data. If its turns are no longer cached, read its files again, unless they changed."""
    if not source.job:
        return None
    if source.dataset and all(map(_has_turns, source.dataset.train[:1])):
        return source.dataset
    with suppress(WorkbenchError, OSError):  # reading writes to the cache, which can fail
        # With any `stage`, preference pairs may be read as conversations, as a pipeline's stage reads them.
        dataset = examine(replace(source.project, stage=source.name), source.model, None)
        if dataset.manifest["fingerprint"] == source.job.data.get("fingerprint"):
            return dataset
    return None


def _has_turns(example: Example) -> bool:
    return bool(example.last_turn or example.messages)


def common_system_prompt(examples: Iterable[Example]) -> str | None:
    """Return the system prompt that all of the examples begin with, if there is one."""
    common = None
    for example in examples:
        messages = example.last_turn["messages"] if example.last_turn else example.messages
        if not messages or messages[0]["role"] != "system":
            return None
        if common not in (None, messages[0]["content"]):
            return None
        common = messages[0]["content"]
    return common


def export_record(source: StoredModel) -> ExportRecord:
    """Gather the record. No weights are read."""
    prompt_format = PromptFormat(source)
    dataset = None if prompt_format.is_text else _training_data(source)
    system_prompt = common_system_prompt(dataset.train) if dataset else None
    if system_prompt is None and not prompt_format.is_text:
        system_prompt = source.project.settings.data.system or None
    context_length, _ = model_limits(source.project, source.model)
    return ExportRecord(
        source=source,
        prompt_format=prompt_format,
        base=_base(source),
        stop_token_ids=prompt_format.stop_token_ids(),
        context_length=context_length,
        system_prompt=system_prompt,
        template_kwargs=dict(template_kwargs.of_project(source.project)),
        dataset=dataset or source.dataset,
    )
