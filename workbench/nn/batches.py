"""A step's examples as forward passes. Every rank works out the same split, so they need not talk."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from workbench.data.dataset import IGNORED, Example
from workbench.ds.plan import Plan

# Splitting off a shorter example costs one more pass; keeping it costs its padding.
MOST_PADDING = {"cpu": 32, "cuda": 512}
_FILLER = Example(np.zeros(2, np.int64), np.full(2, IGNORED), "", 0)


def sides(example: Example) -> list[Example]:
    return [example, example.rejected] if example.rejected else [example]


def count_tokens(examples: Sequence[Example]) -> int:
    return sum(len(side.input_ids) for example in examples for side in sides(example))


def count_labels(examples: Sequence[Example]) -> int:
    return sum(int((example.labels[1:] != IGNORED).sum()) for example in examples)


def _deal(indices: list[int], sizes: list[int], count: int, most: float = math.inf) -> list[list[int]]:
    """Each to the lightest of `count` groups, or to a new one if that would then exceed `most`."""
    groups, loads = [list[int]() for _ in range(count)], [0] * count
    for index in indices:
        lightest = loads.index(min(loads))
        if loads[lightest] and loads[lightest] + sizes[index] > most:
            lightest, groups, loads = len(groups), [*groups, []], [*loads, 0]
        groups[lightest].append(index)
        loads[lightest] += sizes[index]
    return groups


def _fits_padded(group: list[Example], plan: Plan) -> bool:
    if plan.pass_tokens is None:
        return len(group) <= plan.micro_batch_size
    longest = [max(len(side.input_ids) for side in sides(example)) for example in group]
    rows = sum(len(sides(example)) for example in group)
    return (
        max(longest) * rows <= plan.pass_tokens and max(longest) - min(longest) <= MOST_PADDING[plan.device]
    )


def split_micro_batches(examples: Sequence[Example], plan: Plan, rank: int, packed: bool) -> list[list[int]]:
    """This rank's passes, as indices. All ranks get the same number, as ZeRO needs; some may be empty."""
    sizes = [count_tokens([example]) for example in examples]

    def passes_of(own: list[int]) -> list[list[int]]:
        if packed and plan.pass_tokens:  # of even size: a small pass is slow, and a full one takes memory
            fewest = math.ceil(sum(sizes[index] for index in own) / plan.pass_tokens)
            return list(filter(None, _deal(own, sizes, fewest, plan.pass_tokens)))
        groups: list[list[int]] = []
        for index in own:
            if groups and _fits_padded([examples[member] for member in (*groups[-1], index)], plan):
                groups[-1].append(index)
            else:
                groups.append([index])
        return groups

    longest_first = sorted(range(len(examples)), key=lambda index: -sizes[index])
    passes = [passes_of(own) for own in _deal(longest_first, sizes, plan.world_size)]
    return passes[rank] + [[] for _ in range(max(map(len, passes)) - len(passes[rank]))]


@dataclass(frozen=True)
class MicroBatch:
    """Places are indices into the flattened input. They come from lengths, never from a pad id."""

    inputs: dict[str, Any]
    predicting: torch.Tensor
    """The places whose next token has a label."""
    targets: torch.Tensor
    counts: list[int]
    """How many of those each sequence has."""
    last: torch.Tensor
    """The place of each sequence's last token."""

    @property
    def is_packed(self) -> bool:
        return "packed_lengths" in self.inputs

    def sums(self, per_token: torch.Tensor) -> torch.Tensor:
        """For each sequence, in float64."""
        wide = per_token.double()
        return torch.stack([part.sum() for part in wide.split(self.counts)]) if self.counts else wide


def collate(examples: Sequence[Example], device: torch.device, packed: bool = False) -> MicroBatch:
    """A pair is two sequences, the chosen one first. With no examples, two tokens with no loss.

    Padding goes on the right, so no position has only padding to attend to.
    """
    real = [side for example in examples for side in sides(example)]
    sequences = real or [_FILLER]
    lengths = np.array([len(sequence.input_ids) for sequence in sequences])
    ids = np.concatenate([sequence.input_ids for sequence in sequences])
    mask = np.arange(lengths.max()) < lengths[:, None]

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(device, non_blocking=True)

    inputs: dict[str, Any]
    if packed:
        starts = lengths.cumsum() - lengths
        inputs = {
            "input_ids": tensor(ids[None]),
            "position_ids": tensor(mask.nonzero()[1][None].copy()),
            # It is never read. Without a finished mask transformers waits on the device to see if one is due.
            "attention_mask": torch.empty(1, 1, 0, 0, dtype=torch.bool, device=device),
            "packed_lengths": lengths.tolist(),
            "packed_bounds": tensor(np.append(starts, len(ids)).astype(np.int32)),
        }
    else:
        starts, padded = np.arange(len(lengths)) * lengths.max(), np.zeros(mask.shape, np.int64)
        padded[mask] = ids
        inputs = {"input_ids": tensor(padded), "attention_mask": tensor(mask)}
    places = [np.flatnonzero(sequence.labels[1:] != IGNORED) for sequence in sequences]
    return MicroBatch(
        inputs,
        tensor(np.concatenate([own + start for own, start in zip(places, starts, strict=True)])),
        tensor(np.concatenate([s.labels[own + 1] for own, s in zip(places, sequences, strict=True)])),
        [len(own) for own in places[: len(real)]],
        tensor((starts + lengths - 1)[: len(real)]),
    )
