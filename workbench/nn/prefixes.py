"""Finds the tokens that a micro-batch's sequences begin with in common, so that they are computed once.

In a causal model a token's states depend only on the tokens up to it. A sequence that begins like an earlier
one therefore *borrows* that prefix: only its other tokens are put in the packed row, and attention reads the
prefix's keys and values where the earlier sequence has them. Autograd adds up what all borrowers send back.

    sequences    p p p a a     p p p b     p p p c c
    the row      p p p a a     b           c c
    positions    0 1 2 3 4     0 1 2 5     0 1 2 6 7

No position that is read out is borrowed, neither one that predicts a label nor a sequence's last. So each
output has a position of its own, and nothing after attention needs to know of the sharing.
"""

from bisect import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from workbench.data.dataset import IGNORED, Example
from workbench.memory.groups import MIN_PREFIX_SHARE, MIN_PREFIX_TOKENS


class Loan(NamedTuple):
    """What one sequence borrows."""

    tokens: int = 0
    lender: int = 0
    """The index of an earlier sequence, which may itself have borrowed some of those tokens."""


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """Count the tokens that both sequences begin with."""
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def _first_output(sequence: Example) -> int:
    """Return the first position that predicts a label, or else the last position."""
    return int(np.append(sequence.labels[1:] != IGNORED, True).argmax())


def find_loans(sequences: Sequence[Example]) -> list[Loan]:
    """Give each sequence the longest prefix that an earlier one can lend it.

    So a sequence never borrows less because others are put before it, on which `batches.py` relies.
    """
    loans = []
    in_order: list[tuple[bytes, int]] = []
    for index, sequence in enumerate(sequences):
        # In alphabetical order, the longest common prefix is with one of the two neighbours.
        entry = (sequence.input_ids.astype(np.int64).tobytes(), index)
        place = bisect(in_order, entry)
        offers = [
            Loan(common_length(sequence.input_ids, sequences[lender].input_ids), lender)
            for _, lender in in_order[max(place - 1, 0) : place + 1]
        ]
        in_order.insert(place, entry)
        common, lender = max(offers, default=Loan())
        tokens = min(common, _first_output(sequence))
        pays = tokens >= max(MIN_PREFIX_TOKENS, MIN_PREFIX_SHARE * len(sequence.input_ids))
        loans.append(Loan(tokens, lender) if pays else Loan())
    return loans


def token_positions(lengths: Sequence[int], loans: Sequence[Loan]) -> list[np.ndarray]:
    """Lay sequences of these lengths end to end, less what they borrow. Return where each has its tokens."""
    positions: list[np.ndarray] = []
    end = 0
    for length, loan in zip(lengths, loans, strict=True):
        start, end = end, end + length - loan.tokens
        own = np.arange(start, end)
        positions.append(np.append(positions[loan.lender][: loan.tokens], own) if loan.tokens else own)
    return positions


def borrowed_spans(positions: Sequence[np.ndarray], loans: Sequence[Loan]) -> list[tuple[slice, np.ndarray]]:
    """List each run of sequences that borrow one prefix: its span of the row, and where the prefix is."""
    spans: list[tuple[slice, np.ndarray]] = []
    for whole, loan in zip(positions, loans, strict=True):
        if loan.tokens:
            prefix, start = whole[: loan.tokens], int(whole[loan.tokens])
            if spans and spans[-1][0].stop == start and np.array_equal(spans[-1][1], prefix):
                start = spans.pop()[0].start
            spans.append((slice(start, int(whole[-1]) + 1), prefix))
    return spans
