"""The sizes of the models that a project names. Only their config.json is read or fetched."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from workbench.config.project import Project
from workbench.data.tokenizer import model_folder
from workbench.ds.shape import shape_from
from workbench.errors import WorkbenchError
from workbench.models.locate import locate_model


def hidden_size_of(project: Project, model: str | None = None) -> Callable[[], int | None]:
    """For Hugging Face's "auto" bucket sizes, which stay wb's own if the model cannot say."""

    @cache
    def hidden_size() -> int | None:
        with suppress(WorkbenchError, ValueError):
            path = model_folder(project, model or locate_model(project)) / "config.json"
            return shape_from(json.loads(path.read_bytes())).hidden
        return None

    return hidden_size
