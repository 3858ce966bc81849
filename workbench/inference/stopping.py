"""Finds the tokens at which wb stops a stored model, without loading its weights."""

from contextlib import suppress
from types import SimpleNamespace

import transformers

from workbench.inference.export_record import ExportRecord
from workbench.inference.stored_model import StoredModel
from workbench.models.adapters import base_of
from workbench.models.hub import from_pretrained
from workbench.nn.loading import read_config
from workbench.nn.predictions import Predictor


def generation_config(source: StoredModel) -> transformers.GenerationConfig:
    """Return the settings with which transformers would make the model generate."""
    for model in (source.model, base_of(source.model)):
        with suppress(OSError):  # it has no generation_config.json
            return from_pretrained(transformers.GenerationConfig, model)
    return transformers.GenerationConfig.from_model_config(read_config(source.model))


def stated_stop_tokens(source: StoredModel) -> list[int]:
    """Return the tokens at which transformers would stop the model."""
    stated = generation_config(source).eos_token_id
    return [stated] if isinstance(stated, int) else stated or []


def predictor_for(record: ExportRecord) -> Predictor:
    """Make the predictor that `wb eval` would. It reads nothing of a model but its two configs."""
    source = record.source
    model = SimpleNamespace(config=read_config(source.model), generation_config=generation_config(source))
    added_tokens = source.project.settings.data.add_tokens
    return Predictor(model, record.prompt_format.tokenizer, record.stop_token_ids, added_tokens)
