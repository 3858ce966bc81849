"""Cuts parameters out of the flat partitions that each ZeRO rank keeps."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from workbench.tensors.checkpoint import Tensor, sizes
from workbench.tensors.elements import Element
from workbench.tensors.sources import Dealt, Joined

Shapes = dict[str, Any]


def _element(parts: Sequence[Tensor]) -> Element:
    if len({part.element.name for part in parts}) != 1:
        raise ValueError("the partitions differ in dtype")
    return parts[0].element


def _joined(parts: Sequence[Tensor]) -> Joined:
    return Joined([part.source for part in parts], [0, *accumulate(part.count for part in parts)])


def _share(shape: tuple[int, ...], ranks: int) -> int:
    return -(-math.prod(shape) // ranks)


def cut_group(parts: Sequence[Tensor], shapes: Shapes, paddings: Any = None) -> Iterator[tuple[str, Tensor]]:
    """ZeRO-1 and 2: a group's parameters lie end to end, and each rank has one stretch of them."""
    whole, element, offset = _joined(parts), _element(parts), 0
    paddings = [0] * len(shapes) if paddings is None else paddings
    for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
        count = math.prod(sizes(shape))
        yield name, Tensor(element, sizes(shape), Dealt([whole], offset, count))
        offset += count + sizes([padding])[0]
    # The group is padded to a multiple of twice the ranks; some versions save that padding.
    if not 0 <= whole.bounds[-1] - offset < 2 * len(parts):
        raise ValueError(f"the shards hold {whole.bounds[-1]:,} values for parameters that have {offset:,}")


def deal_groups(
    by_rank: Sequence[Sequence[Tensor]], groups: Sequence[Shapes]
) -> Iterator[tuple[str, Tensor]]:
    """ZeRO-3: every rank has an equal share of each parameter, in sub-groups that follow each other."""
    ranks, offset = [_joined(parts) for parts in by_rank], 0
    element = _element([part for parts in by_rank for part in parts])
    for name, shape in (item for shapes in groups for item in shapes.items()):
        share = _share(sizes(shape), len(ranks))
        yield name, Tensor(element, sizes(shape), Dealt(ranks, offset, share))
        offset += share
    for rank, joined in enumerate(ranks):
        if joined.bounds[-1] != offset:
            raise ValueError(f"rank {rank} holds {joined.bounds[-1]:,} values, but its share is {offset:,}")


def deal_fragments(fragments: Sequence[Tensor], shape: Any) -> Tensor:
    """ZeRO-3: a frozen parameter, of which every rank has an equal share."""
    share = _share(sizes(shape), len(fragments))
    if any(fragment.count != share for fragment in fragments):
        raise ValueError("a frozen parameter's fragments do not add up to its shape")
    return Tensor(_element(fragments), sizes(shape), Dealt([part.source for part in fragments], 0, share))
