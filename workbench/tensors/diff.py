"""Pairs the tensors of two checkpoints, and measures how far each moved."""

import math
from collections import Counter
from collections.abc import Collection
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from workbench.tensors.checkpoint import Checkpoint, Tensor
from workbench.tensors.elements import Element
from workbench.tensors.stats import Stats, summarise

MAX_PREFIX_PARTS = 6


class Change(NamedTuple):
    changed: int = 0
    moved: bool = False
    """By more than rounding from one dtype to the other explains."""
    difference: Stats = Stats()
    reference: Stats = Stats()

    @property
    def relative(self) -> float:
        """‖a − b‖ / ‖b‖"""
        if not self.changed:
            return 0.0
        if self.difference.finite < self.difference.count:
            return math.nan
        return self.difference.rms / self.reference.rms if self.reference.rms else math.inf

    def merge(self, other: "Change") -> "Change":
        return Change(
            self.changed + other.changed,
            self.moved or other.moved,
            self.difference.merge(other.difference),
            self.reference.merge(other.reference),
        )


def compare(values: np.ndarray, element: Element, others: np.ndarray, other_element: Element) -> Change:
    if not np.isfinite(others).all():  # a mask's -inf that is in both has not changed
        kept = np.isfinite(others) | ((values != others) & ~(np.isnan(values) & np.isnan(others)))
        values, others = values[kept], others[kept]
    changed = int(np.count_nonzero(values != others))
    moved = changed > 0
    if moved and element.is_float and other_element.is_float and element is not other_element:
        moved = not (_rounds_to(others, element, values) or _rounds_to(values, other_element, others))
    return Change(changed, moved, summarise(np.subtract(values, others, dtype=np.float64)), summarise(others))


def _rounds_to(wide: np.ndarray, element: Element, narrow: np.ndarray) -> bool:
    # The first few values nearly always settle it.
    parts = (slice(64), slice(None))
    return all(np.array_equal(element.decode(element.encode(wide[part])), narrow[part]) for part in parts)


def _shared_prefix(names: Collection[str]) -> str:
    modules = zip(*(name.split(".")[:-1] for name in (min(names), max(names))), strict=False)
    return "".join(f"{word}." for word, _ in takewhile(lambda words: words[0] == words[1], modules))


def _prefixes(names: Collection[str], others: Collection[str]) -> tuple[str, str]:
    """What to drop from the names on each side so that most agree: `module.`, `transformer.` and the like."""
    votes = Counter({("", ""): sum(name in others for name in names)})
    for flipped, (longer, shorter) in enumerate(((names, others), (others, names))):
        found: Counter[tuple[str, str]] = Counter()
        for theirs in dict.fromkeys(("", _shared_prefix(shorter) if len(shorter) > 1 else "")):
            tails = {name.removeprefix(theirs) for name in shorter}
            for name in longer:
                cut = 0
                for _ in range(MAX_PREFIX_PARTS):
                    # Layer 1 is never a renamed layer 0.
                    if name[cut:] in tails and not any(map(str.isdigit, (name[:cut] + theirs).split("."))):
                        found[(theirs, name[:cut]) if flipped else (name[:cut], theirs)] += 1
                    if not (cut := name.find(".", cut) + 1):
                        break
        votes |= found
    return max(votes, key=votes.__getitem__, default=("", ""))


class Pairing(NamedTuple):
    partners: dict[str, Tensor]
    only_in_other: list[str]
    prefixes: tuple[str, str]


def pair(checkpoint: Checkpoint, other: Checkpoint) -> Pairing:
    mine, theirs = checkpoint.tensors, other.tensors
    names = {name: name for name in mine if name in theirs}
    prefixes = ("", "")
    if len(names) * 2 <= min(len(mine), len(theirs)):
        prefixes = _prefixes(mine, theirs)
        for name in mine:
            if name.startswith(prefixes[0]) and (renamed := prefixes[1] + name[len(prefixes[0]) :]) in theirs:
                names[name] = renamed
    # safetensors keeps one name of a tied tensor: its other names are not missing.
    twins = {mine[name].identity(): theirs[partner] for name, partner in names.items()}
    partners = {name: theirs[partner] for name, partner in names.items()}
    for name, tensor in mine.items():
        if name not in partners and (twin := twins.get(tensor.identity())):
            partners[name] = twin
    paired_names = set(names.values())
    paired = {theirs[name].identity() for name in paired_names}
    unpaired = [name for name in theirs if name not in paired_names and theirs[name].identity() not in paired]
    return Pairing(partners, unpaired, prefixes)
