"""Draws the magnitudes of a tensor against the range of a narrower dtype."""

import math
from bisect import bisect_left
from itertools import pairwise

from rich.text import Text

from workbench.tensors.cast import Cast
from workbench.tensors.histogram import Magnitudes
from workbench.views.tensors.columns import BARS, figure

VANISHES, SUBNORMAL, NORMAL, OVERFLOWS = "cyan", "yellow", "green", "red"


def _zone(exponent: int, cast: Cast) -> str:
    """Of the values from 2**exponent to twice that."""
    magnitude = 2.0**exponent if exponent < 1024 else math.inf
    if magnitude < cast.vanishes_up_to:
        return VANISHES
    return (
        SUBNORMAL if magnitude < cast.smallest_normal else NORMAL if magnitude <= cast.largest else OVERFLOWS
    )


def _legend(found: Magnitudes, cast: Cast) -> Text:
    total = sum(found.by_exponent.values())
    subnormal = sum(
        count for exponent, count in found.by_exponent.items() if 2.0**exponent < cast.smallest_normal
    )
    counts = (
        (found.underflow, "vanish", VANISHES),
        (subnormal - found.underflow, "subnormal", SUBNORMAL),
        (total - subnormal - found.overflow, "normal", NORMAL),
        (found.overflow, "overflow", OVERFLOWS),
    )
    parts = [
        Text.assemble(("■ ", colour), (f"{count:,} {name}", "" if count else "dim"))
        for count, name, colour in counts
    ]
    return Text("  ").join([Text(f"|x| in {cast.element.short}:", "bold"), *parts])


def draw(found: Magnitudes, cast: Cast, width: int, height: int) -> list[Text]:
    """A bar for each power of two of |value|, or for several where the width is short of them."""
    if not found.by_exponent or width < 20:
        return [Text("\nNo finite, non-zero floats to draw.", "dim")]
    marks = (cast.vanishes_up_to, cast.smallest_normal, cast.largest)
    edges = [math.ceil(math.log2(mark)) for mark in marks]
    first, last = min(edges[0] - 6, *found.by_exponent), max(edges[-1] + 5, *found.by_exponent)
    # The exponent at which each column begins. A bar is several columns wide where there is room.
    starts = [first + (last + 1 - first) * column // width for column in range(width + 1)]
    counts = [
        sum(found.by_exponent.get(exponent, 0) for exponent in range(start, max(start + 1, stop)))
        for start, stop in pairwise(starts)
    ]
    zones = [_zone(start, cast) for start in starts[:-1]]
    rows, most = max(1, height - 3), max(counts)
    eighths = [math.ceil(8 * rows * count / most) for count in counts]
    lines = [
        Text.assemble(
            *((BARS[max(0, min(8, size - 8 * row))], zone) for size, zone in zip(eighths, zones, strict=True))
        )
        for row in reversed(range(rows))
    ]
    axis, labels = ["─"] * width, Text(style="dim")
    for mark, edge in zip(marks, edges, strict=True):
        column = min(width - 1, bisect_left(starts, edge))
        axis[column], text = "┬", figure(mark, 2)
        if (space := min(column - len(text) // 2, width - len(text)) - len(labels)) > 0:
            labels.append(" " * space + text)
    return [*lines, Text.assemble(*zip(axis, zones, strict=True)), labels, _legend(found, cast)]
