"""Which examples are held out, and which one each position of a run draws.

RandomState is used because its streams, unlike Generator's, are fixed across numpy releases.
"""

from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

import numpy as np

MOST_DRAWS_SHUFFLED_TOGETHER = 500_000_000
_HOLD_OUT, _EPOCH, _ALL_EPOCHS, _SLICE = range(4)


def in_slice(rows: int, bounds: Sequence[float]) -> np.ndarray:
    """Whether each row is in the slice. The seed is fixed, so that no setting can make two slices meet."""
    place = np.random.RandomState([0, _SLICE]).permutation(rows)
    return (round(rows * bounds[0]) <= place) & (place < round(rows * bounds[1]))


def hold_out(count: int, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices to train on and those to evaluate on, both in file order."""
    held = min(max(round(count * fraction), 1), count - 1) if fraction and count else 0
    is_held = np.zeros(count, bool)
    if held:
        is_held[np.random.RandomState([seed, _HOLD_OUT]).permutation(count)[:held]] = True
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


class _Stream:
    """One source's examples, epoch after epoch."""

    def __init__(self, size: int, draws: int, seed: list[int], together: bool) -> None:
        self._size, self._draws, self._seed, self._together = size, draws, seed, together
        self._held: tuple[int, np.ndarray] | None = None

    def _epoch(self, epoch: int) -> np.ndarray:
        return np.random.RandomState([*self._seed, _EPOCH, *divmod(epoch, 2**32)]).permutation(self._size)

    def _all_epochs(self) -> np.ndarray:
        whole, rest = divmod(self._draws, self._size)
        indices = np.arange(self._size, dtype=np.uint32)
        copies = np.concatenate([np.tile(indices, whole), self._epoch(whole)[:rest].astype(np.uint32)])
        np.random.RandomState([*self._seed, _ALL_EPOCHS]).shuffle(copies)
        return copies

    def __getitem__(self, draw: int) -> int:
        epoch, place = (0, draw) if self._together else divmod(draw, self._size)
        if self._held is None or self._held[0] != epoch:
            self._held = epoch, self._all_epochs() if self._together else self._epoch(epoch)
        return int(self._held[1][place])


class Order:
    """Sources take turns in proportion to their weights, so every stretch of the run has the stated mix."""

    def __init__(
        self, sizes: Sequence[int], weights: Sequence[float], length: int, seed: int, together: bool
    ) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        # Each source takes its share of the positions that the sources before it leave.
        self._shares = [
            (weight / sum(exact[index:])).as_integer_ratio() for index, weight in enumerate(exact)
        ]
        self._starts = list(accumulate(sizes, initial=0))
        self.draws: list[int] = []
        for source in range(len(sizes)):
            self.draws.append(self._taken(source, length - sum(self.draws)))
        self._streams = [
            _Stream(size, self.draws[source], [seed, source], together) for source, size in enumerate(sizes)
        ]

    def _taken(self, source: int, positions: int) -> int:
        numerator, denominator = self._shares[source]
        return (2 * positions * numerator + denominator) // (2 * denominator)

    def __getitem__(self, position: int) -> int:
        source = 0
        while (taken := self._taken(source, position)) == self._taken(source, position + 1):
            position -= taken
            source += 1
        return self._starts[source] + self._streams[source][taken]
