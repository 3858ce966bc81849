"""Splits a step's examples into micro-batches, and turns each micro-batch into a model's inputs.

An example is one token sequence, or two if it is a preference pair. A micro-batch is either packed (its
sequences lie end to end in one row) or padded (one row each). A packed one may hold a shared prefix only
once, as `prefixes.py` describes. Every rank works out the same split from the same examples, so the ranks
need not communicate.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.data.dataset import IGNORED, Example
from workbench.ds.plan import Plan
from workbench.nn.attention import WholeSequences
from workbench.nn.prefixes import Loan, borrowed_spans, find_loans, token_positions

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


class _Bundle(NamedTuple):
    """Consecutive examples that stay in one micro-batch, since they share a prefix. Most are of one."""

    indices: list[int]
    tokens: int
    """The most tokens that they add to a micro-batch."""


def _unborrowed(example: Example, before: Example | None = None) -> int:
    """Count the tokens that an example does not borrow, from its other side or from the example before it."""
    own = sequences_of(example)
    loans = find_loans([*sequences_of(before), *own] if before else own)
    return count_tokens([example]) - sum(loan.tokens for loan in loans[-len(own) :])


def _bundles(alone: list[int], added: list[int], max_examples: int, max_tokens: float) -> list[_Bundle]:
    """Join each example to the one before it if that saves tokens, within the limits.

    Each example has `alone` tokens by itself, and `added` after the one before it.
    """
    bundles: list[_Bundle] = []
    for index, (as_first, as_next) in enumerate(zip(alone, added, strict=True)):
        if as_next < as_first:
            indices, tokens = bundles[-1]
            if len(indices) < max_examples and tokens + as_next <= max_tokens:
                bundles[-1] = _Bundle([*indices, index], tokens + as_next)
                continue
        bundles.append(_Bundle([index], as_first))
    return bundles


def _deal(bundles: list[_Bundle], ranks: int) -> list[list[_Bundle]]:
    """Give each rank about equally many tokens. Its bundles come with the longest first."""
    sizes = [bundle.tokens for bundle in bundles]
    longest_first = sorted(range(len(bundles)), key=lambda index: -sizes[index])
    return [[bundles[index] for index in share] for share in _balance(longest_first, sizes, ranks)]


def _deal_with_prefixes(examples: Sequence[Example], plan: Plan) -> list[list[_Bundle]]:
    """Keep a prompt's completions on one rank, unless parting them leaves the busiest rank less to do."""
    alone = [_unborrowed(example) for example in examples]
    added = alone[:1] + [_unborrowed(example, before) for before, example in pairwise(examples)]
    max_examples = len(examples) if plan.pass_tokens else plan.micro_batch_size
    max_tokens = plan.pass_tokens or math.inf
    bundles = _bundles(alone, added, max_examples, max_tokens)
    deals = [_deal(bundles, plan.world_size)]
    size = max((len(bundle.indices) for bundle in bundles), default=1)
    while size > 1 and plan.world_size > 1:
        size = math.ceil(size / 2)
        deals.append(_deal(_bundles(alone, added, size, max_tokens), plan.world_size))
    return min(deals, key=lambda deal: max(sum(bundle.tokens for bundle in share) for share in deal))


def _micro_batches_of(
    bundles: list[_Bundle], examples: Sequence[Example], plan: Plan, packed: bool
) -> list[list[int]]:
    """Put one rank's bundles into micro-batches."""
    if packed and plan.pass_tokens:
        # Even sizes are best: a small micro-batch is slow, and a full one takes the most memory.
        sizes = [bundle.tokens for bundle in bundles]
        fewest = math.ceil(sum(sizes) / plan.pass_tokens)
        groups = _balance(list(range(len(bundles))), sizes, fewest, plan.pass_tokens)
        return [[index for member in group for index in bundles[member].indices] for group in groups if group]
    groups = []
    for indices, _ in bundles:
        if groups and _fit_together([examples[index] for index in (*groups[-1], *indices)], plan):
            groups[-1] += indices
        else:
            groups.append(list(indices))
    return groups


def split_micro_batches(
    examples: Sequence[Example], plan: Plan, rank: int, packed: bool, shared: bool = False
) -> list[list[int]]:
    """Return this rank's micro-batches, each as indices into `examples`. The flags are those of `collate`.

    ZeRO needs every rank to run the same number of micro-batches, so some may be empty.
    """
    if packed and shared:
        plan = replace(plan, pass_tokens=plan.pass_tokens and (plan.shared_tokens or plan.pass_tokens))
        shares = _deal_with_prefixes(examples, plan)
    else:
        singles = [_Bundle([index], count_tokens([example])) for index, example in enumerate(examples)]
        shares = _deal(singles, plan.world_size)
    by_rank = [_micro_batches_of(share, examples, plan, packed) for share in shares]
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
    token_positions: list[np.ndarray]
    """For each sequence, the positions of all its tokens. Those of a shared prefix are in several."""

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


def _packed_inputs(
    sequences: list[Example], loans: list[Loan], positions: list[np.ndarray], device: torch.device
) -> dict[str, Any]:
    """The model's arguments for one row that holds each sequence's tokens, except those that it borrows."""
    ids, position_ids = [], []
    for sequence, loan in zip(sequences, loans, strict=True):
        ids.append(sequence.input_ids[loan.tokens :])
        position_ids.append(np.arange(loan.tokens, len(sequence.input_ids)))
    lengths = [len(own) for own in ids]

    def bounds(sizes: list[int]) -> torch.Tensor:
        return _on_device(np.cumsum([0, *sizes], dtype=np.int32), device)

    inputs = {
        "input_ids": _on_device(np.concatenate(ids)[None], device),
        "position_ids": _on_device(np.concatenate(position_ids)[None], device),
        # Without a mask, transformers would inspect the position ids to find the sequences, and that makes
        # the host wait for the GPU.
        "attention_mask": torch.ones(1, sum(lengths), dtype=torch.bool, device=device),
        "packed_lengths": lengths,
        "packed_bounds": bounds(lengths),
    }
    if any(loan.tokens for loan in loans):
        whole = [len(each) for each in positions]
        in_row = _on_device(np.concatenate(positions), device)
        prefixes = [(span, _on_device(prefix, device)) for span, prefix in borrowed_spans(positions, loans)]
        inputs["packed_whole"] = WholeSequences(whole, bounds(whole), in_row, prefixes)
    return inputs


def _padded_inputs(sequences: list[Example], device: torch.device) -> dict[str, Any]:
    """The model's arguments for one row a sequence.

    Padding goes on the right, so that no position has only padding to attend to, which would give NaN.
    """
    lengths = np.array([len(sequence.input_ids) for sequence in sequences])
    is_token = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros(is_token.shape, np.int64)
    padded[is_token] = np.concatenate([sequence.input_ids for sequence in sequences])
    mask: Any = _on_device(is_token, device)
    mask.has_padding = not is_token.all()  # which `attention.py` reads
    return {"input_ids": _on_device(padded, device), "attention_mask": mask}


def _on_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


def collate(
    examples: Sequence[Example], device: torch.device, packed: bool = False, shared: bool = False
) -> MicroBatch:
    """Make a micro-batch on `device`. A pair becomes two sequences, the chosen one first.

    With `shared`, a packed one holds each long prefix only once. With no examples, the inputs are a filler
    and the outputs are empty.
    """
    real = [sequence for example in examples for sequence in sequences_of(example)]
    sequences = real or [_FILLER]
    lengths = [len(sequence.input_ids) for sequence in sequences]
    if packed:
        loans = find_loans(sequences) if shared else [Loan()] * len(sequences)
        positions = token_positions(lengths, loans)
        inputs = _packed_inputs(sequences, loans, positions, device)
    else:
        width = max(lengths)
        positions = [row * width + np.arange(length) for row, length in enumerate(lengths)]
        inputs = _padded_inputs(sequences, device)

    loss_positions, targets = [], []
    for sequence, own in zip(sequences, positions, strict=True):
        offsets = np.flatnonzero(sequence.labels[1:] != IGNORED)
        loss_positions.append(own[offsets])
        targets.append(sequence.labels[offsets + 1])
    return MicroBatch(
        inputs=inputs,
        loss_positions=_on_device(np.concatenate(loss_positions), device),
        targets=_on_device(np.concatenate(targets), device),
        label_counts=[len(labels) for labels in targets[: len(real)]],
        last_positions=_on_device(np.concatenate([own[-1:] for own in positions])[: len(real)], device),
        token_positions=positions[: len(real)],
    )
