"""Pairs the tensors of two checkpoints, and measures how far each moved."""

import math
from collections.abc import Collection
from itertools import product, takewhile
from typing import NamedTuple

import numpy as np

from workbench.tensors.checkpoint import Checkpoint, Tensor, as_peft_saves
from workbench.tensors.elements import Element
from workbench.tensors.stats import Stats, summarise

MAX_WRAPPERS = 6
# What trainers and task heads put before a model's own names. `encoder` is no wrapper: it is not a `decoder`.
_WRAPPERS = frozenset(
    {"module", "model", "state_dict", "model_state_dict", "net", "_orig_mod", "_forward_module", "base_model"}
    | {
        "actor",
        "pretrained_model",
        "language_model",
        "backbone",
        "transformer",
        "gpt_neox",
        "bert",
        "roberta",
        "distilbert",
    }
)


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


@np.errstate(all="ignore")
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


def _prefixes(names: Collection[str], others: Collection[str]) -> tuple[str, str]:
    """The wrappers, one for each side, without which the most names agree."""

    def unwrapped(wrapped: Collection[str]) -> dict[str, set[str]]:
        tails: dict[str, set[str]] = {"": set(wrapped)}
        for name in wrapped:
            cut = 0
            for word in takewhile(_WRAPPERS.__contains__, name.split(".", MAX_WRAPPERS)[:-1]):
                cut += len(word) + 1
                tails.setdefault(name[:cut], set()).add(name[cut:])
        return dict(sorted(tails.items(), key=lambda item: -len(item[1]))[:16])

    mine, theirs = unwrapped(names), unwrapped(others)
    return max(product(mine, theirs), key=lambda both: len(mine[both[0]] & theirs[both[1]]))


class Pairing(NamedTuple):
    partners: dict[str, Tensor]
    only_in_other: list[str]
    prefixes: tuple[str, str]


def pair(checkpoint: Checkpoint, other: Checkpoint) -> Pairing:
    mine, theirs = checkpoint.tensors, other.tensors
    names = {name: name for name in mine if name in theirs}
    prefixes = ("", "")
    if len(names) * 2 <= min(len(mine), len(theirs)):
        own, others = ({as_peft_saves(name): name for name in side} for side in (mine, theirs))
        prefixes = _prefixes(own, others)
        for name in own:
            if name.startswith(prefixes[0]) and (renamed := prefixes[1] + name[len(prefixes[0]) :]) in others:
                names[own[name]] = others[renamed]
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
