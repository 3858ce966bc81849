"""The model's tokenizer, with the chat template that training uses."""

import os
from importlib import resources
from pathlib import Path
from typing import Any

from workbench.config.project import Project
from workbench.errors import WorkbenchError
from workbench.files import read_settings_text
from workbench.models.config import explaining_load_errors, tokenizer_home
from workbench.models.lazy_transformers import import_transformers

BUILT_IN = ("plain", "raw")
_FILES = (
    "config.json", "*token*.json", "*vocab*", "merges.txt", "*.model", "*.tiktoken", "tekken.json",
    "chat_template.*", "additional_chat_templates/*",
)  # fmt: skip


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
    model = tokenizer_home(model)
    with explaining_load_errors(project, model, "tokenizer"):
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
