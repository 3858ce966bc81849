"""Writes the command lines with which other programs serve an export."""

import json
import os
import re
import shlex

from workbench.inference.export_record import ExportRecord
from workbench.inference.gguf.quantization import FILE_NAME

MODELFILE = "Modelfile"


def _as_argument(path: str) -> str:
    """Keep a relative path from being taken for a flag."""
    return f"./{path}" if path.startswith("-") else path


def transformers_command(folder: str, record: ExportRecord) -> str | None:
    """Return the command that serves a Hugging Face folder. A reward model has none: it writes no text."""
    if record.source.is_classifier:
        return None
    words = ["transformers", "serve", _as_argument(folder)]
    if record.template_kwargs:
        words += ["--chat-template-kwargs", json.dumps(record.template_kwargs, default=str)]
    return shlex.join(words)


def llama_server_command(folder: str, record: ExportRecord) -> str:
    """Return the command that serves the GGUF file in a folder, with the chat template that it holds."""
    words = ["llama-server", "--model", _as_argument(os.path.join(folder, FILE_NAME)), "--jinja"]
    if record.template_kwargs:
        words += ["--chat-template-kwargs", json.dumps(record.template_kwargs, default=str)]
    return shlex.join(words)


def ollama_command(folder: str) -> str:
    """Return the commands that give Ollama the Modelfile in a folder, under the folder's name, and chat."""
    words = re.findall(r"[a-z0-9]+", os.path.basename(os.path.normpath(folder)).lower())
    name = "-".join(words)[:80] or "my-model"
    create = ["ollama", "create", name, "--file", _as_argument(os.path.join(folder, MODELFILE))]
    return f"{shlex.join(create)} && ollama run {name}"
