"""The model's tokenizer, with the chat template that training uses."""

import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from workbench.adapters import base_of
from workbench.config.project import Project
from workbench.data.importing import collecting_rarely, import_transformers
from workbench.errors import WorkbenchError
from workbench.files import read_settings_text

BUILT_IN = ("plain", "raw")
_POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_FILES = (
    "config.json", "*token*.json", "*vocab*", "merges.txt", "*.model", "*.tiktoken", "tekken.json",
    "chat_template.*", "additional_chat_templates/*",
)  # fmt: skip


@contextmanager
def _loading(project: Project, model: str, what: str) -> Iterator[None]:
    silenced = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), collecting_rarely():
            yield
    except Exception as error:  # Hugging Face's libraries raise many kinds, a bare Exception among them
        cause = str(error).strip().partition("\n")[0][:300]
        raise WorkbenchError(
            f"cannot load the {what} of {model}: {cause}",
            where=project.where("model"),
            fix="Check the name and the network; a gated model needs `hf auth login`. "
            "A model that brings its own code is not run. `tiny` needs no download.",
        ) from None
    finally:
        logging.disable(silenced)


def _tokenizer_home(model: str) -> str:
    """An adapter need not bring a tokenizer."""
    return model if os.path.isfile(Path(model) / "tokenizer_config.json") else base_of(model)


@cache  # each call would ask the Hub for the newest revision
def _snapshot_folder(name: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    return Path(hf_hub_download(name, "config.json")).parent


def model_folder(project: Project, model: str) -> Path:
    """Where the model's files are, or will be once transformers has fetched them."""
    model = _tokenizer_home(model)
    if Path(model).is_absolute():
        return Path(model)
    with _loading(project, model, "configuration"):
        return _snapshot_folder(model)


def model_config(project: Project, model: str) -> dict[str, Any]:
    """Its config.json, or that of an adapter's base."""
    path = model_folder(project, base_of(model)) / "config.json"
    with _loading(project, model, "configuration"):
        return dict(json.loads(path.read_bytes()))


def tokenizer_files(folder: Path) -> list[Path]:
    return sorted({path for pattern in _FILES for path in folder.glob(pattern) if path.is_file()})


def built_in_template(name: str) -> str:
    return resources.files("workbench.data").joinpath(f"{name}.jinja").read_text("utf-8")


def chosen_template(project: Project) -> str | None:
    """The template that `data.chat_template` asks for."""
    name = project.settings.data.chat_template
    if name is None:
        return None
    if name in BUILT_IN:
        return built_in_template(name)
    if not os.path.isfile(project.path(name)):
        raise WorkbenchError(
            f"there is no file {name[:80]}",
            where=project.where("data.chat_template"),
            fix="Give the path of a Jinja file, or plain or raw for a built-in template.",
        )
    return read_settings_text(project.path(name)).replace("\r\n", "\n")


def own_tokenizer(project: Project, model: str) -> Any:
    """As the model brings it."""
    model = _tokenizer_home(model)
    with _loading(project, model, "tokenizer"):
        transformers = import_transformers()
        transformers.logging.disable_progress_bar()
        tokenizer = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        if not tokenizer.is_fast:
            raise ValueError("it has no tokenizer.json, which is needed to map tokens to text")
        # Given no vocabulary file, transformers builds an empty tokenizer and does not complain.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise ValueError("its tokenizer files are missing")
    return tokenizer


def load_tokenizer(project: Project, model: str) -> Any:
    template, tokenizer = chosen_template(project), own_tokenizer(project, model)
    if template is None:
        template = tokenizer.chat_template or built_in_template("plain")
    if template in map(built_in_template, BUILT_IN) and opening_ids(tokenizer) == [tokenizer.bos_token_id]:
        template = "{{- bos_token }}\n" + template
    tokenizer.chat_template = template
    return tokenizer


def opening_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before a text: BOS, or nothing."""
    encoding = tokenizer("a").encodings[0]
    return (
        list(encoding.ids[: encoding.special_tokens_mask.index(0)])
        if 0 in encoding.special_tokens_mask
        else []
    )


def model_limits(project: Project, model: str) -> tuple[int | None, int | None]:
    """The model's positions and vocabulary size, where it states them."""
    model = base_of(model)
    with _loading(project, model, "configuration"):
        config = import_transformers().AutoConfig.from_pretrained(model, trust_remote_code=False)
        config = config.get_text_config()
    stated = (getattr(config, key, None) for key in _POSITION_KEYS)
    positions = next((value for value in stated if isinstance(value, int) and value > 0), None)
    return positions, getattr(config, "vocab_size", None)
