"""Charts that take one line of text: a progress bar and a sparkline."""

import numpy as np
from rich.text import Text

from workbench.views.palette import Palette
from workbench.views.plot import NOT_FINITE

_BLOCKS = np.array(list("▁▂▃▄▅▆"))  # not up to full height, so that the rows of a table stay apart


def bar(share: float, width: int, colour: str, palette: Palette) -> Text:
    """Draw a bar of `width` cells, of which `share` are filled. A share of NaN fills none."""
    filled = round(min(share, 1) * width) if share > 0 else 0
    return Text.assemble(("━" * filled, colour), ("─" * (width - filled), palette.line))


def sparkline(values: np.ndarray, width: int, colour: str, palette: Palette) -> Text:
    """Draw a series as `width` blocks. Each shows the highest of its values, so that no spike is lost."""
    if not len(values):
        return Text()
    cells = np.maximum.reduceat(values, np.arange(width) * len(values) // width)
    finite = np.isfinite(cells)
    low = cells[finite].min(initial=np.inf)
    high = cells[finite].max(initial=-np.inf)
    levels = np.zeros(width, int)
    if high > low:
        levels[finite] = np.round((cells[finite] - low) / (high - low) * (len(_BLOCKS) - 1))
    text = Text("".join(np.where(finite, _BLOCKS[levels], NOT_FINITE)), colour)
    text.highlight_words([NOT_FINITE], palette.bad)
    return text
