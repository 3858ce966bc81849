"""Next-token prediction: the objective of both sft and pretrain, which differ only in their labels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from workbench.data.dataset import IGNORED, Example
from workbench.worker.batches import Batch


def weight(examples: Sequence[Example]) -> int:
    """How many terms the examples add to the loss."""
    return sum(int((example.labels[1:] != IGNORED).sum()) for example in examples)


def loss_sum(model: Callable[..., Any], batch: Batch) -> torch.Tensor:
    """In fp32 whatever the model's dtype. A sum, since a mean of means depends on how a step is split."""
    logits = model(**batch.inputs, use_cache=False).logits[:, :-1]
    targets = batch.labels[:, 1:]
    supervised = targets != IGNORED
    return cross_entropy(logits[supervised].float(), targets[supervised], reduction="sum")
