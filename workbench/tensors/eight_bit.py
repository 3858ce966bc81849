"""Reads the moments that `train.optimizer: adamw_8bit` saves, as fp32.

The state of a tensor that the optimizer updates has, under `STATE_KEY`:

    bounds               the index at which each piece of the flattened tensor begins, and then its size
    exp_avg, exp_avg_sq  each with `codes`, a byte for each element; `levels`, what the 256 codes stand for;
                         and `scales`, one for each block. Every piece begins a new block
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from workbench.tensors.checkpoint import Tensor, checked_sizes
from workbench.tensors.elements import ELEMENTS
from workbench.tensors.sources import Concatenated, MalformedError

STATE_KEY = "moments_8bit"
BLOCK = 256
"""How many elements share a scale. bitsandbytes' kernels fix it."""


@dataclass(frozen=True, slots=True, eq=False)
class _Piece:
    """Element i is `levels[codes[first_code + i]] * scales[first_scale + i // BLOCK]`."""

    codes: Tensor
    scales: Tensor
    levels: np.ndarray
    first_code: int
    first_scale: int

    def fill(self, start: int, out: np.ndarray) -> None:
        codes = self.codes.values(self.first_code + start, self.first_code + start + out.size)
        block, skipped = divmod(start, BLOCK)
        first = self.first_scale + block
        scales = self.scales.values(first, first + math.ceil((skipped + out.size) / BLOCK))
        with np.errstate(all="ignore"):  # a scale that is not finite is a finding, not a fault of the reader
            out[:] = self.levels[codes] * scales.repeat(BLOCK)[skipped : skipped + out.size]


def unpacked(moments: Any, name: str) -> Tensor:
    """Return the moment `name`, given what is stored under `STATE_KEY`. Its values are read on demand."""
    codes, scales, levels = (moments[name][key] for key in ("codes", "scales", "levels"))
    dtypes = [part.element.name if isinstance(part, Tensor) else None for part in (codes, scales, levels)]
    if dtypes != ["uint8", "float32", "float32"] or levels.count != 256:
        raise MalformedError("an 8-bit moment is not made of codes, scales and 256 levels")
    bounds = [checked_sizes([bound])[0] for bound in moments["bounds"]]
    if bounds != sorted(set(bounds)) or bounds[:1] != [0] or bounds[-1] != codes.count:
        raise MalformedError("the pieces of an 8-bit moment do not cover it")
    table = levels.values(0, levels.count)
    pieces, blocks = [], 0
    for start, stop in pairwise(bounds):
        pieces.append(_Piece(codes, scales, table, start, blocks))
        blocks += math.ceil((stop - start) / BLOCK)
    if blocks != scales.count:
        raise MalformedError(f"an 8-bit moment has {scales.count:,} scales for {blocks:,} blocks")
    return Tensor(ELEMENTS["float32"], codes.shape, Concatenated(pieces, bounds))
