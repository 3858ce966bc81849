"""Resizes the layers that have a row for each token, and gives new tokens their first values.

Under ZeRO-3 these layers are made whole on every rank, and DeepSpeed shards them again when it starts.
"""

from collections.abc import Sequence
from typing import Any

import torch

from workbench.models.added_tokens import added_token_ids
from workbench.nn.shards import shape_of

_ROWS_AT_A_TIME = 1024


def vocabulary_layers(model: Any) -> dict[str, Any]:
    """Return, by name, the embeddings, the head if there is one, and Gemma's embeddings for each layer."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return {
        name: layer
        for name, layer in model.named_modules()
        if layer in ends or name.endswith("embed_tokens_per_layer")
    }


def row_count(model: Any) -> int:
    """Return how many tokens the model has embeddings for."""
    return shape_of(model.get_input_embeddings().weight)[0]


def _whole(parameter: Any) -> torch.Tensor:
    if not hasattr(parameter, "ds_id"):
        return parameter.data
    import deepspeed

    with deepspeed.zero.GatheredParameters([parameter]):
        return parameter.data.clone()


def _mean_row(matrix: torch.Tensor) -> torch.Tensor:
    total = torch.stack([rows.sum(0, dtype=torch.float64) for rows in matrix.split(_ROWS_AT_A_TIME)]).sum(0)
    return (total / len(matrix)).to(matrix.dtype)


def set_vocabulary_size(config: Any, size: int) -> None:
    """Write the number of tokens into a config, and into its text model's."""
    for holder in (config, config.get_text_config()):
        for key in ("vocab_size", "vocab_size_per_layer_input"):
            if vars(holder).get(key):
                setattr(holder, key, size)


def resize(model: Any, size: int, new_ids: Sequence[int] = (), ids_if_zero: Sequence[int] = ()) -> None:
    """Give the model rows for `size` tokens. A tied matrix stays tied.

    Added rows, those of `new_ids`, and those of `ids_if_zero` that are all zeros become the mean of the old
    ones. Such a token takes at most 1 / vocabulary of the probability, so the model starts as it was (Hewitt
    2021, "Initializing New Word Embeddings for Pretrained Language Models").
    """
    old_size = row_count(model)
    resized: dict[torch.nn.Parameter, torch.nn.Parameter] = {}
    for layer in vocabulary_layers(model).values():
        for name, parameter in list(layer.named_parameters(recurse=False)):
            if parameter not in resized:
                old = _whole(parameter)
                mean = _mean_row(old)
                rows = torch.cat([old[:size], mean.expand(max(size - len(old), 0), *mean.shape)])
                if rows.ndim > 1:  # an adapter could not save a change to the head's bias
                    for index in new_ids:
                        rows[index] = mean
                    for index in ids_if_zero:
                        rows[index] = torch.where(rows[index].any(), rows[index], mean)
                resized[parameter] = torch.nn.Parameter(rows, parameter.requires_grad)
            setattr(layer, name, resized[parameter])
        setattr(layer, "num_embeddings" if isinstance(layer, torch.nn.Embedding) else "out_features", size)
    if size != old_size:
        set_vocabulary_size(model.config, size)
        for module in model.modules():
            if vars(module).get("vocab_size") == old_size:
                module.vocab_size = size


def add_rows(model: Any, name: str, tokens: Sequence[str]) -> list[int]:
    """Give `model`, loaded from `name`, a row for each of `data.add_tokens`, and return their ids."""
    if not tokens:
        return []
    new_ids, old_ids = added_token_ids(name, tokens)
    ids = sorted([*new_ids, *old_ids])
    resize(model, max(row_count(model), ids[-1] + 1), new_ids, old_ids)
    return ids


def make_room(config: Any, name: str, tokens: Sequence[str]) -> None:
    """Give the config of the model `name` the vocabulary size that `add_rows` gives the model."""
    if tokens:
        new_ids, old_ids = added_token_ids(name, tokens)
        set_vocabulary_size(config, max(config.get_text_config().vocab_size, max(new_ids + old_ids) + 1))
