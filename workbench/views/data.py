"""Shows a prepared data set in numbers: its counts, mix of sources, lengths and training order."""

import math

import numpy as np
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from workbench.data import stats
from workbench.data.dataset import Dataset
from workbench.data.likeness import Likeness
from workbench.views.text import counted, literal

BINS = 8
BAR_WIDTH = 40
STEPS_SHOWN = 20
ROWS_NAMED = 5


def summary(dataset: Dataset) -> str:
    """Sum up the rows, examples, tokens and steps in two lines, for the start of a run."""
    totals = stats.totals(dataset)
    eval_examples = sum(map(len, dataset.eval.values()))
    return (
        f"{counted(totals['rows'], 'row')}: {counted(len(dataset.train), 'example')} to train on, "
        f"{eval_examples:,} to evaluate on; "
        f"{totals['truncated']:,} truncated, {totals['dropped']:,} dropped\n"
        f"{counted(totals['tokens'], 'token')}, {totals['supervised_tokens']:,} with a loss; "
        f"block size {dataset.block_size}; {counted(dataset.steps, 'step')}"
    )


def statistics(dataset: Dataset, likeness: Likeness) -> RenderableType:
    """Lay out `wb data stats`: the counts, the mix if there are several sources, and a chart of lengths."""
    counts = stats.statistics(dataset, likeness)
    supervised_share = counts["supervised_tokens"] / max(counts["tokens"], 1)
    epochs = dataset.draws / max(len(dataset.train), 1)
    compared = "training rows, in evaluation"
    if counts["held_out_not_compared"]:
        compared = (
            f"training rows, in {likeness.held_out_compared:,} of {likeness.held_out_rows:,} held-out rows"
        )
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(justify="right")
    table.add_column(style="dim")
    for label, key, remark in (
        ("rows", "rows", ""),
        ("  truncated", "truncated", ""),
        ("  dropped", "dropped", f"{counts['skipped']:,} of them bad rows" if counts["skipped"] else ""),
        ("  duplicates", "duplicates", "kept" if counts["duplicates"] else ""),
        ("  conflicts", "conflicts", "prompts with different answers"),
        ("examples", "examples", ""),
        ("  training", "train_examples", ""),
        ("  evaluation", "eval_examples", "from data.eval" if dataset.eval_stores else ""),
        ("  overlap", "overlap", "in both training and evaluation"),
        ("  near-duplicates", "near_duplicates", f"of {compared}"),
        ("tokens", "tokens", ""),
        ("  with a loss", "supervised_tokens", f"{supervised_share:.0%}"),
        ("block size", "block_size", ""),
        ("steps", "steps", f"of {dataset.manifest['batch_size']:,} examples; epochs: {epochs:,.2f}"),
    ):
        table.add_row(label, f"{counts[key]:,}", remark)
    parts: list[RenderableType] = [table]
    # There is no training order, and so no mix, while any source is empty.
    if len(dataset.stores) > 1 and all(len(indices) for _, indices in dataset.train.parts):
        parts += ["", _mix(dataset)]
    if counts["examples"]:
        parts += ["", _histogram(stats.lengths(dataset), dataset.block_size)]
    near_duplicates = [
        f"{held_out} is {similarity:.0%} like {trained}"
        for held_out, trained, similarity in likeness.near_duplicates[:ROWS_NAMED]
    ]
    parts += _listed(
        "held-out rows that nearly repeat a training row", near_duplicates, counts["near_duplicates"]
    )
    conflicts = [", ".join(map(str, places)) for places in likeness.first_conflicts[:ROWS_NAMED]]
    parts += _listed("rows with the same prompt and different answers", conflicts, likeness.conflicts)
    return Group(*parts)


def _listed(heading: str, lines: list[str], total: int) -> list[RenderableType]:
    if not lines:
        return []
    parts: list[RenderableType] = ["", Text(heading, "bold"), *(literal(f"  {line}") for line in lines)]
    if total > len(lines):
        parts.append(Text(f"  and {total - len(lines):,} more; see --json", "dim"))
    return parts


def _mix(dataset: Dataset) -> Table:
    """Tabulate each source's examples, its share of the run, and how many times the run goes through it."""
    table = Table("source", box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for heading in ("training", "evaluation", "share", "epochs"):
        table.add_column(heading, justify="right")
    for (store, indices), draws in zip(dataset.train.parts, dataset.order.draws, strict=True):
        held_out = 0 if dataset.eval_stores else len(dataset.eval.get(store.name, ()))
        share = draws / dataset.draws
        epochs = draws / len(indices)
        table.add_row(
            literal(store.name), f"{len(indices):,}", f"{held_out:,}", f"{share:.1%}", f"{epochs:,.2f}"
        )
    return table


def _histogram(lengths: np.ndarray, block_size: int) -> RenderableType:
    """Chart the lengths in equal bins up to the block size, with one more bin for all that are longer."""
    longest = int(lengths.max())
    top = min(longest, block_size)
    edges = sorted({math.ceil(top * part / BINS) for part in range(BINS + 1)} | {longest})
    counts, _ = np.histogram(lengths, np.array(edges) + 0.5)  # so that a bin includes its upper edge
    table = Table.grid(padding=(0, 1))
    table.add_column(justify="right")
    table.add_column(justify="right")
    table.add_column(no_wrap=True, overflow="crop")
    block_size_row = ("", "", Text(f"-- block size {block_size} --", "bold"))
    for low, high, count in zip(edges[:-1], edges[1:], counts, strict=True):
        is_too_long = high > block_size
        if is_too_long:
            table.add_row(*block_size_row)
        bar = "█" * math.ceil(BAR_WIDTH * int(count) / int(counts.max()))
        table.add_row(f"{low + 1}-{high}", f"{count:,}", Text(bar, "yellow" if is_too_long else "green"))
    if longest <= block_size:
        table.add_row(*block_size_row)
    heading = f"tokens per example, before any cut: median {np.median(lengths):,.0f}, longest {longest:,}"
    return Group(Text(heading, "bold"), table)


def order(dataset: Dataset) -> RenderableType:
    """Lay out `wb data order`: the indices of the training examples in each of the first steps."""
    table = Table(box=None, pad_edge=False)
    table.add_column("step", justify="right")
    table.add_column("training examples")
    for step in range(1, min(dataset.steps, STEPS_SHOWN) + 1):
        table.add_row(str(step), " ".join(map(str, dataset.batch(step))))
    not_shown = dataset.steps - STEPS_SHOWN
    if not_shown <= 0:
        return table
    return Group(table, Text(f"and {counted(not_shown, 'more step')}; --json lists all", "dim"))
