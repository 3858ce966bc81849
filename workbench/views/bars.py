"""A share as a bar, and a series as one line of blocks."""

import numpy as np
from rich.text import Text

from workbench.views.palette import Palette
from workbench.views.plot import NOT_FINITE

_BLOCKS = np.array(list("▁▂▃▄▅▆"))


def bar(share: float, width: int, colour: str, palette: Palette) -> Text:
    filled = round(min(share, 1) * width) if share > 0 else 0
    return Text.assemble(("━" * filled, colour), ("─" * (width - filled), palette.line))


def sparkline(values: np.ndarray, width: int, colour: str, palette: Palette) -> Text:
    """Each cell shows the highest of its values."""
    if not len(values):
        return Text()
    cells = np.maximum.reduceat(values, np.arange(width) * len(values) // width)
    finite = np.isfinite(cells)
    low, high = cells[finite].min(initial=np.inf), cells[finite].max(initial=-np.inf)
    levels = np.zeros(width, int)
    if high > low:
        levels[finite] = np.round((cells[finite] - low) / (high - low) * (len(_BLOCKS) - 1))
    text = Text("".join(np.where(finite, _BLOCKS[levels], NOT_FINITE)), colour)
    text.highlight_words([NOT_FINITE], palette.bad)
    return text
