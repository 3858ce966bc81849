"""Finds held-out rows that nearly repeat a training row, and equal prompts that have different answers.

A row's *phrases* are its pairs of neighbouring words. The similarity of two rows is Dice's coefficient,
2 |A ∩ B| / (|A| + |B|), over those of their phrases that are not common to many rows, as a format's are.

Comparing every two rows would take quadratic time. So a few of each held-out row's phrases serve as probes,
and it is compared only with the training rows that hold the most of them.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from workbench.data.dataset import Dataset, Examples
from workbench.data.store import Store
from workbench.findings import Place

MIN_SIMILARITY = 0.75
MAX_HELD_OUT_COMPARED = 5_000
MAX_CONFLICTS_LISTED = 100
MAX_ANSWERS_LISTED = 10

# A phrase is common if this share of the rows has it, and at least this many.
_COMMON_SHARE = 0.2
_COMMON_ROWS = 10
_ROWS_SAMPLED = 1_000
_PROBES = 12
_MIN_SHARE_OF_PROBES = 0.25
_ROWS_PER_PROBE = 30
_CANDIDATES = 3
_ROWS_AT_ONCE = 1 << 12
_FILTER_BITS = 22
_MIXER = np.uint32(0x9E3779B1)


class NearDuplicate(NamedTuple):
    """A held-out row, and the training row that is most like it."""

    held_out: Place
    trained: Place
    similarity: float


@dataclass
class Likeness:
    """What the rows of a data set have in common."""

    near_duplicates: list[NearDuplicate]
    """The most similar come first. A row whose very tokens are trained on is not among them."""
    held_out_rows: int
    held_out_compared: int
    conflicts: int
    """How many prompts have more than one answer."""
    first_conflicts: list[list[Place]]
    """For the first of those prompts, a row for each of its first answers."""


class _Rows:
    """The rows of one store, and which of them are trained on and held out."""

    def __init__(self, store: Store, dataset: Dataset) -> None:
        self.store = store
        self.records, self.words = store.wording()
        self.ends = np.cumsum(self.records["words"], dtype=np.int64)
        self.starts = self.ends - self.records["words"].astype(np.int64)
        self.trained = self._among([dataset.train])
        self.held_out = self._among(list(dataset.eval.values()))

    @cached_property
    def examples(self) -> np.ndarray:
        """The index of each row's first example, or of the block in which a document starts. -1: none."""
        if not len(self.store):
            return np.full(len(self.records), -1)
        first_rows = np.ascontiguousarray(self.store.index["row"])
        found = first_rows.searchsorted(self.records["row"])
        is_exact = first_rows[np.minimum(found, len(first_rows) - 1)] == self.records["row"]
        if (
            self.store.kind == "text"
        ):  # a block records only its first row, so this errs at a block's very start
            return np.maximum(found - 1, 0)
        return np.where(is_exact, found, -1)

    def _among(self, selections: list[Examples]) -> np.ndarray:
        is_selected = np.zeros(len(self.store) + 1, bool)  # the last stands for -1
        for selection in selections:
            for store, indices in selection.parts:
                if store is self.store:
                    is_selected[indices] = True
        return is_selected[self.examples]

    def place(self, row: int) -> Place:
        record = self.records[row]
        return Place(file=self.store.facts["files"][record["file"]], line=int(record["line"]))

    def phrases(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the phrases of these rows end to end, and for each its row's position in `rows`."""
        lengths = self.ends[rows] - self.starts[rows]
        owners = np.repeat(np.arange(len(rows)), lengths)
        offsets = np.cumsum(lengths) - lengths
        words = self.words[np.arange(len(owners)) + (self.starts[rows] - offsets)[owners]]
        return _phrases(words, offsets), owners


def _phrases(words: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Hash each word with the one before it. `starts` are the first words of rows, which stand alone."""
    phrases = np.empty(len(words), np.uint32)
    np.multiply(words[:-1], _MIXER, out=phrases[1:])
    phrases[starts[starts < len(words)]] = 0
    phrases += words
    return phrases


def _evenly(rows: np.ndarray, count: int) -> np.ndarray:
    return rows if len(rows) <= count else rows[np.linspace(0, len(rows) - 1, count).astype(int)]


def _distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.unique(values, return_counts=True)


def _once_a_row(phrases: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Drop a phrase's repeats within a row, and order each row's phrases by their hashes."""
    both, _ = _distinct(owners.astype(np.int64) << 32 | phrases)
    return both.astype(np.uint32), both >> 32


def _ranks(groups: np.ndarray) -> np.ndarray:
    """Number the items of each run of equal values from 0."""
    positions = np.arange(len(groups))
    is_first = np.ones(len(groups), bool)
    is_first[1:] = groups[1:] != groups[:-1]
    return positions - np.maximum.accumulate(positions * is_first)


class _Frequencies:
    """How many of a sample of the rows have each phrase."""

    def __init__(self, sources: list[_Rows]) -> None:
        frequent, common = [], []
        for source in sources:
            sample = _evenly(np.arange(len(source.records)), _ROWS_SAMPLED)
            phrases, counts = _distinct(_once_a_row(*source.phrases(sample))[0])
            frequent.append(phrases[counts > 3])
            common.append(phrases[counts >= max(_COMMON_ROWS, _COMMON_SHARE * len(sample))])
        self.frequent = np.concatenate(frequent)
        self.common = np.concatenate(common)

    def telling(self, source: _Rows, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Like `source.phrases`, but with each phrase once a row, and none that is common."""
        phrases, owners = _once_a_row(*source.phrases(rows))
        is_telling = ~np.isin(phrases, self.common, kind="sort")
        return phrases[is_telling], owners[is_telling]


def _probes(phrases: np.ndarray, owners: np.ndarray, frequent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Take a few of each row's phrases, the rare ones first. Their hashes make the choice a random one."""
    is_frequent = _Filter(frequent).may_hold(phrases)
    order = np.argsort(2 * owners + is_frequent, kind="stable")
    chosen = order[_ranks(owners[order]) < _PROBES]
    return phrases[chosen], owners[chosen]


class _Filter:
    """Tells quickly that most phrases are not among the given ones."""

    def __init__(self, phrases: np.ndarray) -> None:
        self._bits = np.zeros(1 << _FILTER_BITS, bool)
        self._bits[phrases & (len(self._bits) - 1)] = True

    def may_hold(self, phrases: np.ndarray) -> np.ndarray:
        return self._bits.take(phrases & (len(self._bits) - 1))

    def drop(self, phrases: np.ndarray) -> None:
        self._bits[phrases & (len(self._bits) - 1)] = False


def _postings(source: _Rows, probes: np.ndarray) -> np.ndarray:
    """Find the training rows that hold each probe, as sorted numbers: the phrase, then 32 bits of row."""
    wanted = _Filter(probes)
    found = [np.empty(0, np.uint64)]
    for first in range(0, len(source.records), _ROWS_AT_ONCE):
        starts = source.starts[first : first + _ROWS_AT_ONCE]
        words = source.words[starts[0] : source.ends[first + len(starts) - 1]]
        phrases = _phrases(words, starts - starts[0])
        positions = np.flatnonzero(wanted.may_hold(phrases))
        rows = first + starts.searchsorted(positions + starts[0], "right") - 1
        is_trained = source.trained[rows]
        # A probe that many rows hold tells little, and its further rows would take most of the time.
        seen, counts = _distinct(phrases[positions])
        wanted.drop(seen[counts > 3])
        found.append(
            phrases[positions[is_trained]].astype(np.uint64) << 32 | rows[is_trained].astype(np.uint64)
        )
    return _distinct(np.concatenate(found))[0]


def _candidates(source: _Rows, probes: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pair each held-out row with the few training rows of `source` that hold the most of its probes."""
    postings = _postings(source, probes)
    lowest = probes.astype(np.uint64) << 32
    starts = postings.searchsorted(lowest)
    counts = np.minimum(postings.searchsorted(lowest | 0xFFFFFFFF, "right") - starts, _ROWS_PER_PROBE)
    probe_of = np.repeat(np.arange(len(probes)), counts)
    rows = postings[starts[probe_of] + _ranks(probe_of)].astype(np.uint32)
    pairs, shared = _distinct(owners[probe_of] << 32 | rows)
    is_likely = shared >= _MIN_SHARE_OF_PROBES * np.bincount(owners)[pairs >> 32]
    pairs, shared = pairs[is_likely], shared[is_likely]
    pairs = pairs[np.lexsort((-shared, pairs >> 32))]
    pairs = pairs[_ranks(pairs >> 32) < _CANDIDATES]
    return pairs >> 32, pairs & 0xFFFFFFFF


def _similarities(first: tuple[np.ndarray, ...], second: tuple[np.ndarray, ...], count: int) -> np.ndarray:
    """Return Dice's coefficient for `count` pairs of rows, given the phrases and owners of either side."""
    phrases, owners = (np.concatenate(both) for both in zip(first, second, strict=True))
    sizes = np.bincount(owners, minlength=count)
    in_either = np.bincount(_once_a_row(phrases, owners)[1], minlength=count)
    return 2 * (sizes - in_either) / np.maximum(sizes, 1)


def _near_duplicates(
    source: _Rows, rows: np.ndarray, sources: list[_Rows], frequencies: _Frequencies
) -> list[NearDuplicate]:
    """Compare these held-out rows of one source with the training rows of all."""
    probes, owners = _probes(*frequencies.telling(source, rows), frequencies.frequent)
    if not len(probes):
        return []
    best: dict[int, NearDuplicate] = {}
    for other in sources:
        if not other.trained.any():
            continue
        positions, candidates = _candidates(other, probes, owners)
        ours, theirs = frequencies.telling(source, rows[positions]), frequencies.telling(other, candidates)
        similarities = _similarities(ours, theirs, len(candidates))
        for pair in np.flatnonzero(similarities >= MIN_SIMILARITY).tolist():
            row, similarity = int(rows[positions[pair]]), float(similarities[pair])
            if row not in best or similarity > best[row].similarity:
                best[row] = NearDuplicate(source.place(row), other.place(candidates[pair]), similarity)
    return list(best.values())


def _not_trained_verbatim(source: _Rows, sources: list[_Rows]) -> np.ndarray:
    """Return the held-out rows, less those that `stats.overlap` counts."""
    rows = np.flatnonzero(source.held_out)
    if source.store.kind == "text" or not len(rows):
        return rows
    trained = [other.store.index["digest"][other.examples[other.trained]] for other in sources]
    digests, wanted = np.sort(np.concatenate(trained)), source.store.index["digest"][source.examples[rows]]
    return rows[digests.searchsorted(wanted, "right") == digests.searchsorted(wanted)]


def _conflicts(sources: list[_Rows]) -> tuple[int, list[list[Place]]]:
    in_use = [
        np.flatnonzero((each.trained | each.held_out) & (each.records["question"] != 0)) for each in sources
    ]
    owners = np.repeat(np.arange(len(sources)), list(map(len, in_use)))
    rows = np.concatenate(in_use)
    questions, answers = (
        np.concatenate([source.records[name][used] for source, used in zip(sources, in_use, strict=True)])
        for name in ("question", "answer")
    )
    if not len(rows):
        return 0, []
    order = np.argsort(questions)
    questions, answers = questions[order], answers[order]
    starts = np.flatnonzero(_ranks(questions) == 0)
    ends = np.append(starts[1:], len(order))
    in_conflict = np.flatnonzero(np.minimum.reduceat(answers, starts) != np.maximum.reduceat(answers, starts))
    first_rows = np.minimum.reduceat(order, starts)[in_conflict]
    listed = []
    for prompt in in_conflict[np.argsort(first_rows)[:MAX_CONFLICTS_LISTED]]:
        same = np.arange(starts[prompt], ends[prompt])
        same = same[np.argsort(order[same])]
        _, first_with_answer = np.unique(answers[same], return_index=True)
        shown = order[same[np.sort(first_with_answer)[:MAX_ANSWERS_LISTED]]]
        listed.append([sources[owners[index]].place(rows[index]) for index in shown])
    return len(in_conflict), listed


def likeness(dataset: Dataset) -> Likeness:
    """Compare the rows of a data set."""
    sources = [_Rows(store, dataset) for store in (*dataset.stores, *dataset.eval_stores)]
    held_out = [_not_trained_verbatim(source, sources) for source in sources]
    total = sum(map(len, held_out))
    compared = [_evenly(rows, -(-MAX_HELD_OUT_COMPARED * len(rows) // max(total, 1))) for rows in held_out]
    frequencies = _Frequencies(sources)
    found = []
    for source, rows in zip(sources, compared, strict=True):
        found += _near_duplicates(source, rows, sources, frequencies)
    found.sort(key=lambda duplicate: -duplicate.similarity)
    return Likeness(found, total, sum(map(len, compared)), *_conflicts(sources))
