"""Decides which examples are sliced off or held out, and which one comes at each position of a run.

All of it is a function of sizes and seeds, so that any rank, or a resumed run, can work out any step's batch.
It uses numpy's RandomState, whose streams, unlike Generator's, are fixed across numpy releases.
"""

from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

import numpy as np

MAX_DRAWS_SHUFFLED_TOGETHER = 500_000_000
"""`data.global_sample_mapping` holds the whole run's order in memory, at four bytes an example."""
# Each use of randomness adds its own number to the seed, so that their streams are independent.
_HOLD_OUT, _EPOCH, _ALL_EPOCHS, _SLICE = range(4)


def in_slice(rows: int, bounds: Sequence[float]) -> np.ndarray:
    """Return a mask of the rows that a shuffle puts between two fractions, such as [0.2, 0.6].

    The shuffle's seed is fixed, so that no setting can make disjoint slices share a row.
    """
    shuffled_position = np.random.RandomState([0, _SLICE]).permutation(rows)
    start, end = round(rows * bounds[0]), round(rows * bounds[1])
    return (start <= shuffled_position) & (shuffled_position < end)


def hold_out(count: int, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Split `range(count)` into the indices to train on and those to evaluate on, both ascending.

    With any `fraction` above 0, each side gets at least one of two or more examples.
    """
    is_held_out = np.zeros(count, bool)
    if fraction and count > 1:
        held_out = min(max(round(count * fraction), 1), count - 1)
        is_held_out[np.random.RandomState([seed, _HOLD_OUT]).permutation(count)[:held_out]] = True
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)


class _SourceOrder:
    """The shuffled order of one source's examples, epoch after epoch."""

    def __init__(self, size: int, draws: int, seed: list[int], shuffle_together: bool) -> None:
        self._size = size
        self._draws = draws
        self._seed = seed
        self._shuffle_together = shuffle_together
        # The last permutation that was made, and its epoch.
        self._cached: tuple[int, np.ndarray] | None = None

    def _shuffle_epoch(self, epoch: int) -> np.ndarray:
        # Each number in a seed has 32 bits, so the epoch takes two.
        return np.random.RandomState([*self._seed, _EPOCH, *divmod(epoch, 2**32)]).permutation(self._size)

    def _shuffle_all_epochs(self) -> np.ndarray:
        """Shuffle, as one, exactly the examples that shuffling each epoch would have given."""
        full_epochs, remainder = divmod(self._draws, self._size)
        repeated = np.tile(np.arange(self._size, dtype=np.uint32), full_epochs)
        last_epoch = self._shuffle_epoch(full_epochs)[:remainder].astype(np.uint32)
        indices = np.concatenate([repeated, last_epoch])
        np.random.RandomState([*self._seed, _ALL_EPOCHS]).shuffle(indices)
        return indices

    def __getitem__(self, position: int) -> int:
        if self._shuffle_together:
            if self._cached is None:
                self._cached = 0, self._shuffle_all_epochs()
            return int(self._cached[1][position])
        epoch, position_in_epoch = divmod(position, self._size)
        if self._cached is None or self._cached[0] != epoch:
            self._cached = epoch, self._shuffle_epoch(epoch)
        return int(self._cached[1][position_in_epoch])


class Order:
    """Maps a position in a run to an example's index among all sources, laid end to end.

    Sources take turns in proportion to their weights, so every stretch of the run has the stated mix. The
    first source takes its share of all positions, the second its share of those that are left, and so on.
    A source with the share s takes round(n * s) of the first n positions that reach it.
    """

    def __init__(
        self, sizes: Sequence[int], weights: Sequence[float], length: int, seed: int, shuffle_together: bool
    ) -> None:
        """`length` is the examples in the whole run. `shuffle_together` is `data.global_sample_mapping`."""
        exact_weights = [Fraction(str(weight)) for weight in weights]  # by way of text, 0.1 is 1/10
        self._shares = [
            (weight / sum(exact_weights[source:])).as_integer_ratio()
            for source, weight in enumerate(exact_weights)
        ]
        self._starts = list(accumulate(sizes, initial=0))
        self.draws: list[int] = []
        """How many examples the run takes from each source."""
        for source in range(len(sizes)):
            self.draws.append(self._taken_by(source, length - sum(self.draws)))
        self._source_orders = [
            _SourceOrder(size, self.draws[source], [seed, source], shuffle_together)
            for source, size in enumerate(sizes)
        ]

    def _taken_by(self, source: int, positions: int) -> int:
        """Return floor(positions * share + 1/2), in integers so that it is exact for a run of any length."""
        numerator, denominator = self._shares[source]
        return (2 * positions * numerator + denominator) // (2 * denominator)

    def __getitem__(self, position: int) -> int:
        source = 0
        while True:  # the last source's share is 1, so it takes whatever reaches it
            taken_before = self._taken_by(source, position)
            if self._taken_by(source, position + 1) != taken_before:
                return self._starts[source] + self._source_orders[source][taken_before]
            position -= taken_before
            source += 1
