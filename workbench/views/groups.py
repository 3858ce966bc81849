"""Lays out a group of completions to one prompt side by side, each with its rewards and its calls of tools.

docs/run-folder.md describes the records.
"""

import json
import math
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

from workbench.views.palette import Palette
from workbench.views.text import inline, number

MIN_COLUMN_WIDTH = 34
MAX_CALL_CHARACTERS = 300
_GAP = 2

Sample = dict[str, Any]


def _shortened(text: str, style: str) -> Text:
    if len(text) > MAX_CALL_CHARACTERS:
        text = f"{text[:MAX_CALL_CHARACTERS]}…"
    return inline(text.strip(), style)


def _as_call(function: dict[str, Any]) -> str:
    arguments = (
        f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in function["arguments"].items()
    )
    return f"{function['name']}({', '.join(arguments)})"


def tool_lines(sample: Sample, palette: Palette) -> Iterator[Text]:
    """Yield a line for each thing that came before a completion's last turn: text, a call → or a result ←."""
    for turn in sample.get("turns", []):
        if turn["role"] == "tool":
            has_failed = turn["content"].startswith("Error: ")
            yield _shortened(f"← {turn['content']}", palette.bad if has_failed else palette.green)
        elif turn["content"].strip():
            yield _shortened(turn["content"], palette.muted)
        for call in turn.get("tool_calls", []):
            yield _shortened(f"→ {_as_call(call['function'])}", palette.purple)


def _scores(sample: Sample, palette: Palette) -> Iterator[RenderableType]:
    advantage = sample["advantage"]
    colour = palette.green if advantage > 0 else palette.bad if advantage < 0 else palette.muted
    title = Text.assemble(
        ("reward ", palette.muted),
        (number(sample["reward"], 3), f"bold {palette.orange}"),
        (" advantage ", palette.muted),
        (f"{'+' if advantage > 0 else ''}{number(advantage, 3)}", f"bold {colour}"),
    )
    yield Rule(title, align="left", style=palette.line)
    if rewards := sample.get("rewards"):
        each = " · ".join(f"{name} {number(value, 3)}" for name, value in rewards.items())
        yield inline(each, palette.muted)
    if sample.get("masked"):
        yield Text("left out of the loss", f"italic {palette.yellow}")


def group_grid(group: list[Sample], write: Callable[[Sample], Text], palette: Palette, width: int) -> Table:
    """Make as many columns as fit, with the best completion first. `write` gives a completion's own text."""
    most = max((width + _GAP) // (MIN_COLUMN_WIDTH + _GAP), 1)
    rows = math.ceil(len(group) / most)
    columns = math.ceil(len(group) / rows)  # eight go four and four, and not six and two
    grid = Table.grid(padding=(0, _GAP, 0, 0), expand=True)
    for _ in range(columns):
        grid.add_column(ratio=1, overflow="fold")
    ranked = sorted(group, key=lambda sample: -sample["advantage"])
    cells = [Group(*_scores(sample, palette), write(sample)) for sample in ranked]
    for start in range(0, len(cells), columns):
        grid.add_row(*cells[start : start + columns])
    return grid
