"""Ties a launch's Hugging Face models to one commit each, and fetches them before any worker starts.

A worker would download with no progress while its GPU waits, and a compute node may have no network.
"""

import os

from workbench.config.project import Project
from workbench.data.tokenizer import own_tokenizer
from workbench.errors import WorkbenchError
from workbench.models import hub
from workbench.models.adapters import base_of
from workbench.models.config import explaining_load_errors, model_config, model_folder
from workbench.models.recorded import recorded_hub_model
from workbench.runs.job import Job
from workbench.tensors.shards import WEIGHT_FILES


def at_commit(project: Project, key: str, model: str, earlier: Job | None) -> str:
    """Return the located `model` of the setting `key` as OWNER/NAME@COMMIT, unless it is a folder.

    A run that is continued keeps the commit that its `earlier` job got, wherever the branch has moved since.
    """
    if os.path.isabs(model):
        return model
    if earlier:
        model = recorded_hub_model(earlier, project, key) or model
    # Hugging Face's cache names a snapshot's folder after its commit.
    return hub.at_revision(model, model_folder(project, model, key).name)


def fetch(project: Project, key: str, model: str) -> None:
    """Put all that a worker reads of the model, or of an adapter's base, into Hugging Face's cache."""
    base = base_of(model)
    if os.path.isabs(base):
        return
    own_name = model_config(project, base).get("transformers_weights")  # a file name of their own
    candidates = [own_name] if isinstance(own_name, str) else WEIGHT_FILES
    with explaining_load_errors(project, base, "weights", key):
        weights = hub.download_weights(base, candidates)
        hub.download_optional(base, ["generation_config.json", *hub.PROCESSOR_FILES])
    if weights is None:
        message = f"{base} has no weights in safetensors or PyTorch's format"
        raise WorkbenchError(message, where=project.where(key), fix="Name another model or revision.")
    if key != "model":  # the policy's came with tokenizing the data
        own_tokenizer(project, model)
