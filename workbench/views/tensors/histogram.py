"""Draws the magnitudes of a tensor's values, on a log scale, against the range of a narrower dtype."""

import math
from bisect import bisect_left
from itertools import pairwise

from rich.text import Text

from workbench.tensors.cast import Cast
from workbench.tensors.histogram import Magnitudes
from workbench.views.tensors.columns import BARS, statistic_text

# The colour of a magnitude, by what becomes of it in the cast.
VANISHES = "cyan"
SUBNORMAL = "yellow"
NORMAL = "green"
OVERFLOWS = "red"


def _colour(exponent: int, cast: Cast) -> str:
    """Return the colour of the magnitudes from 2**exponent to twice that."""
    magnitude = 2.0**exponent if exponent < 1024 else math.inf
    if magnitude < cast.vanishes_up_to:
        return VANISHES
    if magnitude < cast.smallest_normal:
        return SUBNORMAL
    if magnitude <= cast.largest:
        return NORMAL
    return OVERFLOWS


def _legend(magnitudes: Magnitudes, cast: Cast) -> Text:
    by_exponent = magnitudes.by_exponent
    total = sum(by_exponent.values())
    below_normal = sum(by_exponent[each] for each in by_exponent if 2.0**each < cast.smallest_normal)
    parts = [Text(f"|x| in {cast.element.short}:", "bold")]
    for count, name, colour in (
        (magnitudes.underflow, "vanish", VANISHES),
        (below_normal - magnitudes.underflow, "subnormal", SUBNORMAL),
        (total - below_normal - magnitudes.overflow, "normal", NORMAL),
        (magnitudes.overflow, "overflow", OVERFLOWS),
    ):
        parts.append(Text.assemble(("■ ", colour), (f"{count:,} {name}", "" if count else "dim")))
    return Text("  ").join(parts)


def _bars(counts: list[int], colours: list[str], height: int) -> list[Text]:
    """Draw a bar for each count, top line first. Rounding up keeps even a single value visible."""
    tallest = max(counts)
    eighths = [math.ceil(8 * height * count / tallest) for count in counts]
    lines = []
    for level in reversed(range(height)):
        blocks = [BARS[max(0, min(8, size - 8 * level))] for size in eighths]
        lines.append(Text.assemble(*zip(blocks, colours, strict=True)))
    return lines


def _axis(ticks: list[tuple[int, float]], colours: list[str]) -> list[Text]:
    """Draw the axis and the line of labels under it. A tick is a column and the magnitude there."""
    width = len(colours)
    axis = ["─"] * width
    labels = Text(style="dim")
    for column, magnitude in ticks:
        axis[column] = "┬"
        text = statistic_text(magnitude, 2)
        start = min(column - len(text) // 2, width - len(text))
        if start > len(labels):  # a label that would touch the one before it is left out
            labels.append(" " * (start - len(labels)) + text)
    return [Text.assemble(*zip(axis, colours, strict=True)), labels]


def draw(magnitudes: Magnitudes, cast: Cast, width: int, height: int) -> list[Text]:
    """Return the lines of a histogram with a bar for each power of two, an axis and a legend.

    A bar is several columns wide where there is room, and covers several powers where there is not.
    """
    by_exponent = magnitudes.by_exponent
    if not by_exponent or width < 20:
        return [Text("\nNo finite, non-zero floats to draw.", "dim")]
    limits = (cast.vanishes_up_to, cast.smallest_normal, cast.largest)
    limit_exponents = [math.ceil(math.log2(limit)) for limit in limits]

    # The axis covers every value, and the dtype's range with a margin.
    first = min(limit_exponents[0] - 6, *by_exponent)
    last = max(limit_exponents[-1] + 5, *by_exponent)
    # The exponent at which each column begins, and then that at which the last one ends.
    starts = [first + (last + 1 - first) * column // width for column in range(width + 1)]
    counts = []
    for start, stop in pairwise(starts):
        counts.append(sum(by_exponent[exponent] for exponent in range(start, max(start + 1, stop))))
    colours = [_colour(start, cast) for start in starts[:-1]]
    ticks = [
        (min(width - 1, bisect_left(starts, exponent)), limit)
        for exponent, limit in zip(limit_exponents, limits, strict=True)
    ]
    return [*_bars(counts, colours, max(1, height - 3)), *_axis(ticks, colours), _legend(magnitudes, cast)]
