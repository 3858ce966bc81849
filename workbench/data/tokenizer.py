"""Loads a model's tokenizer, and gives it the chat template that training uses."""

import os
from importlib import resources
from pathlib import Path
from typing import Any

from workbench.config.project import Project
from workbench.errors import WorkbenchError
from workbench.files import read_settings_text
from workbench.models.added_tokens import add_tokens
from workbench.models.config import explaining_load_errors, tokenizer_source
from workbench.models.hub import from_pretrained
from workbench.models.lazy_transformers import import_transformers

BUILT_IN = ("plain", "raw")
"""The chat templates that come with wb, as `.jinja` files in this package."""
ORIGINAL_EOS = "original_eos"
"""A key of a saved tokenizer_config.json, which maps its EOS to the one that the model came with."""
_TOKENIZER_FILE_PATTERNS = (
    "config.json", "*token*.json", "*vocab*", "merges.txt", "*.model", "*.tiktoken", "tekken.json",
    "chat_template.*", "additional_chat_templates/*",
)  # fmt: skip


def tokenizer_files(folder: Path) -> list[Path]:
    """List the files in a model's folder that can affect how text is tokenized."""
    paths = {path for pattern in _TOKENIZER_FILE_PATTERNS for path in folder.glob(pattern)}
    return sorted(path for path in paths if path.is_file())


def built_in_template(name: str) -> str:
    """Return the Jinja source of one of `BUILT_IN`."""
    return resources.files("workbench.data").joinpath(f"{name}.jinja").read_text("utf-8")


def chosen_template(project: Project) -> str | None:
    """Return the Jinja source that `data.chat_template` names, or None if the choice is the model's."""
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


def read_tokenizer(model: str) -> Any:
    """Load the tokenizer of a folder or a Hugging Face name, and let transformers' errors through."""
    transformers = import_transformers()
    transformers.logging.disable_progress_bar()
    tokenizer = from_pretrained(transformers.AutoTokenizer, model, trust_remote_code=False)
    tokenizer.name_or_path = model  # with its revision, from which saving takes the files
    # A saved model names its end-of-turn token as EOS, for servers. Documents still end with the original.
    replaced = tokenizer.init_kwargs.get(ORIGINAL_EOS)
    if isinstance(replaced, dict) and tokenizer.eos_token in replaced:
        tokenizer.eos_token = replaced[tokenizer.eos_token]
    return tokenizer


def own_tokenizer(project: Project, model: str) -> Any:
    """Load the tokenizer as the model ships it, with the model's own chat template or none."""
    model = tokenizer_source(model)
    with explaining_load_errors(project, model, "tokenizer"):
        tokenizer = read_tokenizer(model)
        if not tokenizer.is_fast:
            raise ValueError("it has no tokenizer.json, which is needed to map tokens to text")
        # Given no vocabulary file, transformers builds an empty tokenizer and does not complain.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise ValueError("its tokenizer files are missing")
    return tokenizer


def load_tokenizer(project: Project, model: str) -> Any:
    """Load the tokenizer for training. Its template is `data.chat_template`, the model's own, or `plain`."""
    template = chosen_template(project)
    tokenizer = own_tokenizer(project, model)
    add_tokens(tokenizer, project.settings.data.add_tokens)
    if template is None:
        template = tokenizer.chat_template or built_in_template("plain")
    is_built_in = template in map(built_in_template, BUILT_IN)
    # Nothing is added to a rendered chat, so the template has to write BOS if the model expects it.
    if is_built_in and opening_ids(tokenizer) == [tokenizer.bos_token_id]:
        template = "{{- bos_token }}\n" + template
    tokenizer.chat_template = template
    return tokenizer


def opening_ids(tokenizer: Any) -> list[int]:
    """Return the tokens that the tokenizer puts before any text: usually BOS, or none."""
    encoding = tokenizer("a").encodings[0]
    if 0 not in encoding.special_tokens_mask:
        return []
    first_of_text = encoding.special_tokens_mask.index(0)
    return list(encoding.ids[:first_of_text])
