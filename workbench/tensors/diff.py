"""The work behind `--diff`: pairing the tensors of two checkpoints, and measuring how far each has moved."""

import math
from collections.abc import Collection
from itertools import product
from typing import NamedTuple

import numpy as np

from workbench.tensors.checkpoint import Checkpoint, Tensor, as_peft_saves
from workbench.tensors.elements import Element
from workbench.tensors.stats import Stats, summarise

MAX_WRAPPERS = 6
"""The most words of `_WRAPPERS`, as in `module.model.`, that are stripped from the start of a name."""
MAX_PREFIXES = 16
"""The most prefixes that are tried for each checkpoint."""

# What trainers and task heads put before a model's own names. `encoder` is not among them, or an encoder's
# tensors would be paired with a decoder's.
_WRAPPERS = frozenset(
    {
        "_forward_module",
        "_orig_mod",
        "actor",
        "backbone",
        "base_model",
        "bert",
        "distilbert",
        "gpt_neox",
        "language_model",
        "model",
        "model_state_dict",
        "module",
        "net",
        "pretrained_model",
        "roberta",
        "state_dict",
        "transformer",
    }
)


class Change(NamedTuple):
    """How a tensor a differs from its partner b in the other checkpoint."""

    changed: int = 0
    """The number of elements that differ."""
    moved: bool = False
    """Whether a and b differ, other than by one of them being the other rounded to a narrower dtype."""
    difference: Stats = Stats()
    """The statistics of a − b."""
    baseline: Stats = Stats()
    """The statistics of b."""

    @property
    def relative(self) -> float:
        """The relative change ‖a − b‖₂ / ‖b‖₂. It is NaN if any difference is not finite."""
        if not self.changed:
            return 0.0
        if self.difference.finite < self.difference.count:
            return math.nan
        if not self.baseline.rms:
            return math.inf
        return self.difference.rms / self.baseline.rms  # ‖x‖₂ = rms · √n, and n is the same for both

    def merge(self, other: "Change") -> "Change":
        """Return the change of both sets of elements together."""
        return Change(
            self.changed + other.changed,
            self.moved or other.moved,
            self.difference.merge(other.difference),
            self.baseline.merge(other.baseline),
        )


@np.errstate(all="ignore")
def compare(values: np.ndarray, element: Element, others: np.ndarray, other_element: Element) -> Change:
    """Compare a chunk of decoded values with the same chunk of the partner. Each comes with its dtype."""
    if not np.isfinite(others).all():
        # A NaN or infinity that both hold, such as an attention mask's -inf, is no change. It is left out,
        # since subtracting it from itself would give NaN.
        both_nan = np.isnan(values) & np.isnan(others)
        kept = np.isfinite(others) | ((values != others) & ~both_nan)
        values, others = values[kept], others[kept]
    changed = int(np.count_nonzero(values != others))
    moved = changed > 0
    if moved and element.is_float and other_element.is_float and element is not other_element:
        moved = not (_rounds_to(others, element, values) or _rounds_to(values, other_element, others))
    difference = np.subtract(values, others, dtype=np.float64)
    return Change(changed, moved, summarise(difference), summarise(others))


def _rounds_to(wide: np.ndarray, element: Element, narrow: np.ndarray) -> bool:
    """Tell whether rounding `wide` to the dtype `element` gives exactly `narrow`."""
    for part in (slice(64), slice(None)):  # the first few values nearly always settle it
        rounded = element.decode(element.encode(wide[part]))
        if not np.array_equal(rounded, narrow[part]):
            return False
    return True


def _names_by_prefix(names: Collection[str]) -> dict[str, set[str]]:
    """Map "" and the commonest prefixes made of `_WRAPPERS` to the names that have them, less the prefix."""
    tails: dict[str, set[str]] = {"": set(names)}
    for name in names:
        length = 0
        for word in name.split(".", MAX_WRAPPERS)[:-1]:
            if word not in _WRAPPERS:
                break
            length += len(word) + 1
            tails.setdefault(name[:length], set()).add(name[length:])
    commonest_first = sorted(tails.items(), key=lambda item: -len(item[1]))
    return dict(commonest_first[:MAX_PREFIXES])


def _best_prefixes(names: Collection[str], other_names: Collection[str]) -> tuple[str, str]:
    """Return the prefixes, one for each side, without which the most names agree."""
    tails = _names_by_prefix(names)
    other_tails = _names_by_prefix(other_names)

    def agreeing(prefixes: tuple[str, str]) -> int:
        return len(tails[prefixes[0]] & other_tails[prefixes[1]])

    return max(product(tails, other_tails), key=agreeing)


def _match_names(
    names: Collection[str], other_names: Collection[str]
) -> tuple[dict[str, str], tuple[str, str]]:
    """Map names to their partners' names. Also return the prefixes that were stripped to match them."""
    matches = {name: name for name in names if name in other_names}
    if len(matches) * 2 > min(len(names), len(other_names)):  # most agree as they are
        return matches, ("", "")
    originals = {as_peft_saves(name): name for name in names}
    other_originals = {as_peft_saves(name): name for name in other_names}
    prefix, other_prefix = _best_prefixes(originals, other_originals)
    for name, original in originals.items():
        renamed = other_prefix + name.removeprefix(prefix)
        if name.startswith(prefix) and renamed in other_originals:
            matches[original] = other_originals[renamed]
    return matches, (prefix, other_prefix)


class Pairing(NamedTuple):
    """Which tensor of the other checkpoint each tensor is compared with."""

    partners: dict[str, Tensor]
    """The other checkpoint's tensors, under this checkpoint's names."""
    only_in_other: list[str]
    prefixes: tuple[str, str]
    """What was stripped from this checkpoint's names, and from the other's, to make them agree."""


def pair(checkpoint: Checkpoint, other: Checkpoint) -> Pairing:
    """Pair tensors by name, looking through wrappers such as `module.` and through tied names."""
    matches, prefixes = _match_names(checkpoint.tensors, other.tensors)
    partners = {name: other.tensors[other_name] for name, other_name in matches.items()}

    # safetensors keeps only one name of a tied tensor, so its other names are not missing, on either side.
    by_identity = {checkpoint.tensors[name].identity(): partner for name, partner in partners.items()}
    for name, tensor in checkpoint.tensors.items():
        if name not in partners and (partner := by_identity.get(tensor.identity())):
            partners[name] = partner
    matched_names = set(matches.values())
    matched_identities = {other.tensors[name].identity() for name in matched_names}
    only_in_other = [
        name
        for name, tensor in other.tensors.items()
        if name not in matched_names and tensor.identity() not in matched_identities
    ]
    return Pairing(partners, only_in_other, prefixes)
