"""Finds the special tokens in a run's data that its base model never trained, and LoRA would leave so.

A base model often ships with its chat template's tokens, whose rows are still zero or all alike. With such a
row for the end of a turn, no adapter on the inner layers can make the model stop.
"""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from workbench.config.project import Project
from workbench.data.dataset import Dataset
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.models.adapters import ROW_FOR_EACH_TOKEN, adapter_config, base_of, trainable_token_ids
from workbench.models.config import model_folder
from workbench.tensors.checkpoint import Tensor
from workbench.tensors.opening import open_checkpoint

NEAR_ZERO = 0.01
"""A row is untrained if its norm is below this share of a typical row's."""
NEAR_EQUAL = 0.01
"""It is also untrained if another added token's row is within this share of its norm."""
_EXAMPLES_READ = 1000
_TYPICAL_ROWS = 256
_MOST_TWINS = 512


def _rows(matrix: Tensor, ids: list[int]) -> np.ndarray:
    width = matrix.shape[1]
    return np.stack([matrix.values(index * width, (index + 1) * width) for index in ids]).astype(np.float32)


def _untrained(matrix: Tensor, used: list[int], added: list[int]) -> Iterator[int]:
    """Yield those of the `used` ids whose row of `matrix` looks untrained."""
    count = matrix.shape[0]
    typical = np.median(
        np.linalg.norm(_rows(matrix, list(range(0, count, count // _TYPICAL_ROWS + 1))), axis=1)
    )
    ids = [index for index in dict.fromkeys([*used, *added[:_MOST_TWINS]]) if index < count]
    rows = _rows(matrix, ids) if ids else np.empty((0, 0))
    for index, row in zip(ids, rows, strict=True):
        if index in used:
            norm = np.linalg.norm(row)
            alike = np.linalg.norm(rows - row, axis=1) <= NEAR_EQUAL * norm  # which includes the row itself
            if norm <= NEAR_ZERO * typical or alike.sum() > 1:
                yield index


def _token_matrices(project: Project, model: str) -> dict[str, Tensor]:
    """Open the embeddings and the head, by the name of their layer. A model yet to be downloaded has none."""
    try:
        tensors = open_checkpoint(
            Path(model) if adapter_config(model) else model_folder(project, model)
        ).tensors
    except (WorkbenchError, OSError):
        return {}
    return {
        match[1]: tensor
        for name, tensor in tensors.items()
        if (match := ROW_FOR_EACH_TOKEN.search(name)) and len(tensor.shape) == 2 and tensor.element.is_float
    }


def untrained_token_warnings(project: Project, model: str, dataset: Dataset) -> list[Finding]:
    """Warn of the untrained tokens in the training data whose rows this run would not train either."""
    settings, adapter = project.settings, adapter_config(model)
    if not settings.lora.rank:
        return []
    tokenizer = json.loads(dataset.tokenizer_file.read_bytes())
    added = {token["id"]: token["content"] for token in tokenizer.get("added_tokens", [])}
    matrices = _token_matrices(project, base_of(model))
    if adapter:
        trained_layers = [*(adapter.get("modules_to_save") or []), *(adapter.get("target_modules") or [])]
        trained_layers += _token_matrices(project, model)  # it replaces these, so the base's rows say nothing
        trained_ids = trainable_token_ids(adapter)
    else:
        trained_layers = [*settings.lora.modules_to_save, *settings.lora.targets]
        trained_ids = {index for index, token in added.items() if token in settings.data.add_tokens}
    seen = set(dataset.stop_token_ids)
    for example in islice(dataset.train, _EXAMPLES_READ):
        seen.update(np.unique(example.input_ids).tolist())
    used = sorted((seen & set(added)) - trained_ids)
    trained_leaves = {name.rpartition(".")[2] for name in trained_layers}
    frozen = [matrix for name, matrix in matrices.items() if name not in trained_leaves]
    untrained = sorted({index for matrix in frozen for index in _untrained(matrix, used, list(added))})
    if not untrained:
        return []
    names = [added[index] for index in untrained]
    message = f"the base model never trained {', '.join(names)}, and LoRA leaves their rows alone"
    if set(untrained) & set(dataset.stop_token_ids) and settings.spec.head == "lm":
        message += ": the model may never learn to stop"
    cure = f"set data.add_tokens to {json.dumps([*settings.data.add_tokens, *names], ensure_ascii=False)}."
    fix = f"To train them, start from a `wb export` of it and {cure}" if adapter else f"To train them, {cure}"
    return [Finding("warning", "data.add_tokens", message, fix, code="untrained-tokens")]
