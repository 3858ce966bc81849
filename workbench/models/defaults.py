"""Fills in what a config.json leaves out, with the defaults that transformers has for its family.

It needs transformers, and not torch.
"""

from contextlib import suppress
from typing import Any

from workbench.config.project import Project
from workbench.errors import WorkbenchError
from workbench.models.adapters import base_of
from workbench.models.config import explaining_load_errors, model_config, model_folder
from workbench.models.lazy_transformers import import_transformers

# A family may store these under other names, or derive them, as Nemotron-H does from its list of layers.
_COMMON_NAMES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")


def config_with_defaults(project: Project, model: str) -> dict[str, Any]:
    """Return the model's config.json with every key that transformers gives it, also under `text_config`.

    One that transformers cannot read, such as that of a family which it lacks, is returned as it is written.
    """
    with suppress(WorkbenchError), explaining_load_errors(project, model, "configuration"):
        folder = model_folder(project, base_of(model))
        parsed = import_transformers().AutoConfig.from_pretrained(folder, trust_remote_code=False)
        text = parsed.get_text_config()
        return _as_dict(parsed) if text is parsed else parsed.to_dict() | {"text_config": _as_dict(text)}
    return model_config(project, model)


def _as_dict(parsed: Any) -> dict[str, Any]:
    keys = dict(parsed.to_dict())
    for name in _COMMON_NAMES:
        with suppress(Exception):  # the family has no such size, or one for each layer
            keys[name] = getattr(parsed, name)
    return keys
