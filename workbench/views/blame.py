"""Shows what `wb blame` found: the ranked rows, and what training without them did."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from workbench.views.text import counted, inline, literal, number

MAX_CHARACTERS = 200
"""How much of the prompt and of the response is repeated above the table."""

ESTIMATE = "The ranking is an estimate, and a score is relative to the strongest row's."
DISAGREEMENT = "The ranking is an estimate: such rows are often mislabelled, but may only be hard."


def _shortened(text: str) -> str:
    return text if len(text) <= MAX_CHARACTERS else text[:MAX_CHARACTERS] + "…"


def _table(rows: Sequence[Mapping[str, Any]]) -> Table:
    table = Table(box=None, pad_edge=False, expand=True, header_style="bold")
    table.add_column("#", justify="right")
    table.add_column("score", justify="right")
    table.add_column("file:line", overflow="fold", max_width=30)
    has_prompts = any(row["prompt"] for row in rows)
    for heading in ("prompt", "trained on") if has_prompts else ("trained on",):
        table.add_column(heading, ratio=1, no_wrap=True)
    for rank, row in enumerate(rows, 1):
        texts = [inline(row["prompt"], "dim")] if has_prompts else []
        place = inline(f"{row['file']}:{row['line']}", "cyan")
        table.add_row(str(rank), number(row["score"], 3), place, *texts, inline(row["text"]))
    return table


def ranking(found: Mapping[str, Any]) -> RenderableType:
    """Lay out the JSON of `wb blame`, but for its `verified`."""
    rows = counted(found["trained_rows"], "row")
    among = f"of the {rows} that {found['run']} trained on by step {found['step']:,}"
    if found["response"] is None:
        return Group(
            literal(f"It disagrees most with these, {among}:"),
            _table(found["rows"]),
            Text(DISAGREEMENT, "dim"),
        )
    return Group(
        Text.assemble(("prompt    ", "bold"), inline(_shortened(found["prompt"]))),
        Text.assemble(("response  ", "bold"), inline(_shortened(found["response"]))),
        literal(f"These did most to teach it, {among}:"),
        _table(found["rows"]),
        Text(ESTIMATE, "dim"),
    )


def _probability(log_probability: float) -> str:
    return number(math.exp(log_probability), 3) if log_probability > -700 else "below 1e-300"


def proof(verified: Mapping[str, Any], run: str) -> RenderableType:
    """Lay out the `verified` of `wb blame --verify`."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column("trained")
    for heading in ("probability", "log-probability", "change"):
        table.add_column(heading, justify="right")
    table.add_column("run", overflow="fold")
    start, top, other = verified["log_probability"], verified["top"], verified["random"]
    table.add_row("on all rows", _probability(start), f"{start:.3f}", "", inline(run))
    count = len(top["rows"])
    for label, each in ((f"without the top {count:,}", top), (f"without {count:,} at random", other)):
        value = each["log_probability"]
        table.add_row(
            label, _probability(value), f"{value:.3f}", f"{each['change']:+.3f}", inline(each["run"])
        )
    if verified["confirmed"]:
        verdict = Text(
            "The top rows taught it: masking them lowered it more than random rows moved it.", "green"
        )
    else:
        verdict = Text(
            "Not confirmed: masking the top rows lowered it no more than random rows moved it. The model may "
            "have known it before, or many rows may teach it.",
            "yellow",
        )
    return Group(table, verdict)
