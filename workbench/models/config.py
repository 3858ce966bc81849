"""Reads a model's config.json, and says what it allows, without loading any weights."""

import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from workbench.config.project import Project
from workbench.errors import WorkbenchError
from workbench.library_errors import first_line
from workbench.models import hub
from workbench.models.adapters import base_of, saved_vocabulary_size
from workbench.models.lazy_transformers import import_transformers, rare_garbage_collection

POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
"""The names under which different families state their context length."""
_GENERAL_FIX = (
    "Check the name and the network; a gated model needs `hf auth login`. "
    "A model that brings its own code is not run. `tiny` needs no download."
)


@contextmanager
def explaining_load_errors(project: Project, model: str, what: str, key: str = "model") -> Iterator[None]:
    """Silence Hugging Face's libraries in the block, and turn anything they raise into a `WorkbenchError`.

    `what` is the part of the model that the block loads, such as "tokenizer". `key` names the model.
    """
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), rare_garbage_collection():
            yield
    except Exception as error:  # Hugging Face's libraries raise many kinds, a bare Exception among them
        cause, fix = hub.explain(error, model) or (first_line(error), _GENERAL_FIX)
        message = f"cannot load the {what} of {model}: {cause}"
        raise WorkbenchError(message, where=project.where(key), fix=fix) from None
    finally:
        logging.disable(previous_level)


def tokenizer_source(model: str) -> str:
    """Return the model to load the tokenizer from: this one, or the base of an adapter that has none."""
    return model if os.path.isfile(Path(model) / "tokenizer_config.json") else base_of(model)


@cache  # each call would ask the Hub for the newest revision
def _snapshot_folder(name: str) -> Path:
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    return hub.download(name, "config.json").parent


def model_folder(project: Project, model: str, key: str = "model") -> Path:
    """Return the folder that holds the model's tokenizer, or will once transformers has downloaded it."""
    model = tokenizer_source(model)
    if Path(model).is_absolute():
        return Path(model)
    with explaining_load_errors(project, model, "configuration", key):
        return _snapshot_folder(model)


def model_config(project: Project, model: str) -> dict[str, Any]:
    """Return the model's config.json as it is written. For an adapter, return its base model's."""
    path = model_folder(project, base_of(model)) / "config.json"
    with explaining_load_errors(project, model, "configuration"):
        return dict(json.loads(path.read_bytes()))


def model_limits(project: Project, model: str) -> tuple[int | None, int | None]:
    """Return the model's context length and vocabulary size, each None if the model has none.

    Unlike `model_config`, this imports transformers, which fills in the family's defaults.
    """
    base = base_of(model)
    with explaining_load_errors(project, base, "configuration"):
        config = hub.from_pretrained(import_transformers().AutoConfig, base, trust_remote_code=False)
        config = config.get_text_config()  # a multimodal model nests its language model's
    stated = (getattr(config, key, None) for key in POSITION_KEYS)
    positions = next((value for value in stated if isinstance(value, int) and value > 0), None)
    size = getattr(config, "vocab_size", None)
    if size is None or project.settings.data.add_tokens:  # with which the model grows to fit its tokenizer
        return positions, None
    return positions, saved_vocabulary_size(model, size)
