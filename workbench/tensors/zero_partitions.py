"""Puts parameters back together from the flat partitions that ZeRO ranks save. No value is read here.

For the parameters A and B of one optimizer group, on two ranks:

    ZeRO-1 and 2 flatten the group, and split that.   rank 0: A A A A    rank 1: A B B B
    ZeRO-3 splits each parameter, padded (.) to a     rank 0: A A A B B  rank 1: A A . B .
    multiple of the number of ranks.

The fp32 master weights and Adam's moments are laid out alike.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from workbench.tensors.checkpoint import Tensor, checked_sizes
from workbench.tensors.elements import Element
from workbench.tensors.sources import Concatenated, MalformedError, Partitioned

Shapes = dict[str, Any]
"""The shapes of one optimizer group's parameters, by name, in the order in which they were flattened."""


def _common_element(parts: Sequence[Tensor]) -> Element:
    if len({part.element.name for part in parts}) != 1:
        raise MalformedError("the partitions differ in dtype")
    return parts[0].element


def _concatenate(parts: Sequence[Tensor]) -> Concatenated:
    return Concatenated([part.source for part in parts], [0, *accumulate(part.count for part in parts)])


def _partition_size(shape: tuple[int, ...], ranks: int) -> int:
    """Return how many elements of a parameter each ZeRO-3 rank holds: ⌈elements / ranks⌉."""
    return (math.prod(shape) + ranks - 1) // ranks


def unflatten_group(
    partitions: Sequence[Tensor], shapes: Shapes, paddings: Any = None
) -> Iterator[tuple[str, Tensor]]:
    """Yield the parameters of one group under ZeRO-1 or 2, given each rank's partition of it.

    `paddings` has the number of unused elements after each parameter, if DeepSpeed aligned them.
    """
    flat = _concatenate(partitions)
    element = _common_element(partitions)
    if paddings is None:
        paddings = [0] * len(shapes)
    offset = 0
    for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
        shape = checked_sizes(shape)
        count = math.prod(shape)
        yield name, Tensor(element, shape, Partitioned([flat], offset, count))  # a slice of `flat`
        offset += count + checked_sizes([padding])[0]
    # The group is padded to a multiple of twice the number of ranks. Some versions save that padding.
    stored = flat.bounds[-1]
    if not 0 <= stored - offset < 2 * len(partitions):
        raise MalformedError(f"the shards hold {stored:,} values for parameters that have {offset:,}")


def gather_trained(
    partitions_by_rank: Sequence[Sequence[Tensor]], groups: Sequence[Shapes]
) -> Iterator[tuple[str, Tensor]]:
    """Yield the trained parameters under ZeRO-3.

    A rank saves one flat tensor for each sub-group. End to end, they hold its partition of every parameter,
    in the order of `groups`.
    """
    flat_by_rank = [_concatenate(partitions) for partitions in partitions_by_rank]
    element = _common_element([part for partitions in partitions_by_rank for part in partitions])
    offset = 0
    for shapes in groups:
        for name, shape in shapes.items():
            shape = checked_sizes(shape)
            size = _partition_size(shape, len(flat_by_rank))
            yield name, Tensor(element, shape, Partitioned(flat_by_rank, offset, size))
            offset += size
    for rank, flat in enumerate(flat_by_rank):
        stored = flat.bounds[-1]
        if stored != offset:
            raise MalformedError(f"rank {rank} holds {stored:,} values, but its share is {offset:,}")


def gather_frozen(fragments: Sequence[Tensor], shape: Any) -> Tensor:
    """Return one frozen parameter under ZeRO-3, given each rank's partition, which is saved on its own."""
    shape = checked_sizes(shape)
    size = _partition_size(shape, len(fragments))
    if any(fragment.count != size for fragment in fragments):
        raise MalformedError("a frozen parameter's fragments do not add up to its shape")
    sources = [fragment.source for fragment in fragments]
    return Tensor(_common_element(fragments), shape, Partitioned(sources, 0, size))
