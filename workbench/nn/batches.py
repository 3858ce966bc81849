"""Splits a step's examples into micro-batches, and turns each micro-batch into a model's inputs.

An example is one token sequence, or two if it is a preference pair. A micro-batch is either packed (its
sequences lie end to end in one row) or padded (one row each). Every rank works out the same split from the
same examples, so the ranks need not communicate.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from workbench.data.dataset import IGNORED, Example
from workbench.ds.plan import Plan

MAX_PADDING = {"cpu": 32, "cuda": 512}
"""By device: the most padding tokens for one example. Beyond it, another micro-batch costs less."""

_FILLER = Example(np.zeros(2, np.int64), np.full(2, IGNORED), "", 0)
"""What a rank runs when it has no example left: two tokens outside the loss mask."""


def sequences_of(example: Example) -> list[Example]:
    """Return the example itself, followed by its rejected side if it is a preference pair."""
    if example.rejected:
        return [example, example.rejected]
    return [example]


def count_tokens(examples: Sequence[Example]) -> int:
    """Count the input tokens, on both sides of each pair."""
    return sum(len(sequence.input_ids) for example in examples for sequence in sequences_of(example))


def count_labels(examples: Sequence[Example]) -> int:
    """Count the tokens in the loss mask. A sequence's first token never counts, since nothing predicts it."""
    return sum(int((example.labels[1:] != IGNORED).sum()) for example in examples)


def _balance(
    indices: list[int], sizes: list[int], group_count: int, max_load: float = math.inf
) -> list[list[int]]:
    """Put each index into the lightest group, or into a new one if the lightest would exceed `max_load`."""
    groups: list[list[int]] = [[] for _ in range(group_count)]
    loads = [0] * group_count
    for index in indices:
        target = loads.index(min(loads))
        if loads[target] and loads[target] + sizes[index] > max_load:
            target = len(groups)
            groups.append([])
            loads.append(0)
        groups[target].append(index)
        loads[target] += sizes[index]
    return groups


def _fit_together(examples: list[Example], plan: Plan) -> bool:
    """Whether these examples may share a micro-batch, by the number of examples or of padded tokens."""
    if plan.pass_tokens is None:
        return len(examples) <= plan.micro_batch_size
    lengths = [max(len(sequence.input_ids) for sequence in sequences_of(example)) for example in examples]
    rows = sum(len(sequences_of(example)) for example in examples)
    return max(lengths) * rows <= plan.pass_tokens and max(lengths) - min(lengths) <= MAX_PADDING[plan.device]


def split_micro_batches(examples: Sequence[Example], plan: Plan, rank: int, packed: bool) -> list[list[int]]:
    """Return this rank's micro-batches, each as indices into `examples`.

    ZeRO needs every rank to run the same number of micro-batches, so some may be empty.
    """
    sizes = [count_tokens([example]) for example in examples]

    def split(indices: list[int]) -> list[list[int]]:
        if packed and plan.pass_tokens:
            # Even sizes are best: a small micro-batch is slow, and a full one takes the most memory.
            fewest = math.ceil(sum(sizes[index] for index in indices) / plan.pass_tokens)
            return [group for group in _balance(indices, sizes, fewest, plan.pass_tokens) if group]
        groups: list[list[int]] = []
        for index in indices:
            if groups and _fit_together([examples[member] for member in (*groups[-1], index)], plan):
                groups[-1].append(index)
            else:
                groups.append([index])
        return groups

    longest_first = sorted(range(len(examples)), key=lambda index: -sizes[index])
    by_rank = [split(indices) for indices in _balance(longest_first, sizes, plan.world_size)]
    missing = max(map(len, by_rank)) - len(by_rank[rank])
    return by_rank[rank] + [[] for _ in range(missing)]


@dataclass(frozen=True)
class MicroBatch:
    """The inputs of one forward pass, and where to read its outputs.

    A position is an index into the flattened input. Positions are worked out from the sequences' lengths
    and never from a pad token's id, which real text may contain.
    """

    inputs: dict[str, Any]
    """The keyword arguments for the model."""
    loss_positions: torch.Tensor
    """The positions whose next token is in the loss mask."""
    targets: torch.Tensor
    """The next token at each of those positions."""
    label_counts: list[int]
    """How many of those positions each sequence has."""
    last_positions: torch.Tensor
    """The position of each sequence's last token."""

    @property
    def is_packed(self) -> bool:
        """Whether the sequences lie end to end in one row."""
        return "packed_lengths" in self.inputs

    def sequence_sums(self, per_token: torch.Tensor) -> torch.Tensor:
        """Add up, for each sequence and in float64, values that belong to the `loss_positions`."""
        values = per_token.double()
        if not self.label_counts:
            return values  # empty, but still in the graph, so that this rank has a backward pass to run
        return torch.stack([part.sum() for part in values.split(self.label_counts)])


def collate(examples: Sequence[Example], device: torch.device, packed: bool = False) -> MicroBatch:
    """Make a micro-batch on `device`. A pair becomes two sequences, the chosen one first.

    With no examples, the inputs are a filler and the outputs are empty. Padding goes on the right, so that
    no position has only padding to attend to, which would give NaN.
    """
    real = [sequence for example in examples for sequence in sequences_of(example)]
    sequences = real or [_FILLER]
    lengths = np.array([len(sequence.input_ids) for sequence in sequences])
    ids = np.concatenate([sequence.input_ids for sequence in sequences])
    is_token = np.arange(lengths.max()) < lengths[:, None]

    def on_device(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(device, non_blocking=True)

    inputs: dict[str, Any]
    if packed:
        starts = lengths.cumsum() - lengths
        _, position_ids = is_token.nonzero()  # they count from 0 in each sequence
        inputs = {
            "input_ids": on_device(ids[None]),
            "position_ids": on_device(position_ids[None].copy()),
            # Without a mask, transformers would inspect the position ids to find the sequences, and that
            # makes the host wait for the GPU.
            "attention_mask": torch.ones(1, len(ids), dtype=torch.bool, device=device),
            "packed_lengths": lengths.tolist(),
            "packed_bounds": on_device(np.append(starts, len(ids)).astype(np.int32)),
        }
    else:
        starts = np.arange(len(lengths)) * lengths.max()
        padded = np.zeros(is_token.shape, np.int64)
        padded[is_token] = ids
        inputs = {"input_ids": on_device(padded), "attention_mask": on_device(is_token)}
        inputs["attention_mask"].has_padding = not is_token.all()  # which `attention.py` reads

    loss_positions, targets = [], []
    for sequence, start in zip(sequences, starts, strict=True):
        offsets = np.flatnonzero(sequence.labels[1:] != IGNORED)
        loss_positions.append(start + offsets)
        targets.append(sequence.labels[offsets + 1])
    return MicroBatch(
        inputs=inputs,
        loss_positions=on_device(np.concatenate(loss_positions)),
        targets=on_device(np.concatenate(targets)),
        label_counts=[len(labels) for labels in targets[: len(real)]],
        last_positions=on_device((starts + lengths - 1)[: len(real)]),
    )
