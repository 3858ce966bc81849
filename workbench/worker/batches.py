"""A step's examples as forward passes. Every rank works out the same split, so they need not talk."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from workbench.data.dataset import IGNORED, Example
from workbench.ds.plan import Plan

# Splitting off a shorter example costs one more pass; keeping it costs its padding.
MOST_PADDING = {"cpu": 32, "cuda": 512}


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, torch.Tensor]
    labels: torch.Tensor


def _fits(group: list[Example], example: Example, plan: Plan) -> bool:
    if len(group) >= plan.micro_batch_size:
        return False
    longest = len(group[0].input_ids)
    return plan.pass_tokens is None or (
        longest * (len(group) + 1) <= plan.pass_tokens
        and longest - len(example.input_ids) <= MOST_PADDING[plan.device]
    )


def split(examples: Sequence[Example], plan: Plan, rank: int) -> list[list[Example]]:
    """This rank's passes. All ranks get the same number, as ZeRO needs; some may be empty."""
    longest_first = sorted(examples, key=lambda example: -len(example.input_ids))
    passes: list[list[list[Example]]] = [[] for _ in range(plan.world_size)]
    for index, example in enumerate(longest_first):
        own = passes[index % plan.world_size]
        if own and _fits(own[-1], example, plan):
            own[-1].append(example)
        else:
            own.append([example])
    return passes[rank] + [[] for _ in range(max(map(len, passes)) - len(passes[rank]))]


def collate(examples: Sequence[Example], device: torch.device) -> Batch:
    """Padding goes on the right, so no position has only padding to attend to.

    The mask is boolean and comes from lengths, never from a pad id, which is often the stop token.
    With no examples, the batch is two tokens with no loss.
    """
    lengths = np.array([len(example.input_ids) for example in examples] or [2])
    mask = np.arange(lengths.max()) < lengths[:, None]
    input_ids, labels = np.zeros(mask.shape, np.int64), np.full(mask.shape, IGNORED, np.int64)
    if examples:
        input_ids[mask] = np.concatenate([example.input_ids for example in examples])
        labels[mask] = np.concatenate([example.labels for example in examples])
    inputs = {"input_ids": input_ids, "attention_mask": mask}
    return Batch(
        {name: torch.from_numpy(array).to(device) for name, array in inputs.items()},
        torch.from_numpy(labels).to(device),
    )
