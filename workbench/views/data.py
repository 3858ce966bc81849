"""A data set in numbers."""

import numpy as np
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from workbench.data import stats
from workbench.data.dataset import Dataset
from workbench.views.text import counted, literal

BINS, BAR_WIDTH, STEPS_SHOWN = 8, 40, 20


def summary(dataset: Dataset) -> str:
    """The essentials, in two lines."""
    total = stats.totals(dataset)
    evaluated = sum(map(len, dataset.eval.values()))
    return (
        f"{counted(total['rows'], 'row')}: {counted(len(dataset.train), 'example')} to train on, "
        f"{evaluated:,} to evaluate on; {total['truncated']:,} truncated, {total['dropped']:,} dropped\n"
        f"{counted(total['tokens'], 'token')}, {total['supervised_tokens']:,} with a loss; "
        f"block size {dataset.block_size}; {counted(dataset.steps, 'step')}"
    )


def statistics(dataset: Dataset) -> RenderableType:
    found = stats.statistics(dataset)
    share = found["supervised_tokens"] / max(found["tokens"], 1)
    passes = dataset.draws / max(len(dataset.train), 1)
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(justify="right")
    table.add_column(style="dim")
    for label, key, remark in (
        ("rows", "rows", ""),
        ("  truncated", "truncated", ""),
        ("  dropped", "dropped", f"{found['skipped']:,} of them bad rows" if found["skipped"] else ""),
        ("  duplicates", "duplicates", "kept" if found["duplicates"] else ""),
        ("examples", "examples", ""),
        ("  training", "train_examples", ""),
        ("  evaluation", "eval_examples", "from data.eval" if dataset.eval_stores else ""),
        ("  overlap", "overlap", "in both training and evaluation"),
        ("tokens", "tokens", ""),
        ("  with a loss", "supervised_tokens", f"{share:.0%}"),
        ("block size", "block_size", ""),
        ("steps", "steps", f"of {dataset.manifest['batch_size']:,} examples; epochs: {passes:,.2f}"),
    ):
        table.add_row(label, f"{found[key]:,}", remark)
    parts: list[RenderableType] = [table]
    if len(dataset.stores) > 1 and all(len(kept) for _, kept in dataset.train.parts):
        parts += ["", _mix(dataset)]
    if found["examples"]:
        parts += ["", _histogram(stats.lengths(dataset), dataset.block_size)]
    return Group(*parts)


def _mix(dataset: Dataset) -> Table:
    table = Table("source", box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for heading in ("training", "evaluation", "share", "epochs"):
        table.add_column(heading, justify="right")
    for (store, kept), draws in zip(dataset.train.parts, dataset.order.draws, strict=True):
        held = 0 if dataset.eval_stores else len(dataset.eval.get(store.name, ()))
        share, passes = draws / dataset.draws, draws / len(kept)
        table.add_row(literal(store.name), f"{len(kept):,}", f"{held:,}", f"{share:.1%}", f"{passes:,.2f}")
    return table


def _histogram(lengths: np.ndarray, block_size: int) -> RenderableType:
    longest = int(lengths.max())
    top = min(longest, block_size)
    edges = sorted({-(-top * part // BINS) for part in range(BINS + 1)} | {longest})
    counts = np.histogram(lengths, np.array(edges) + 0.5)[0]
    table = Table.grid(padding=(0, 1))
    table.add_column(justify="right")
    table.add_column(justify="right")
    table.add_column(no_wrap=True, overflow="crop")
    limit = ("", "", Text(f"-- block size {block_size} --", "bold"))
    for low, high, count in zip(edges[:-1], edges[1:], counts, strict=True):
        if high > block_size:
            table.add_row(*limit)
        bar = "█" * -(-BAR_WIDTH * int(count) // int(counts.max()))
        table.add_row(
            f"{low + 1}-{high}", f"{count:,}", Text(bar, "yellow" if high > block_size else "green")
        )
    if longest <= block_size:
        table.add_row(*limit)
    heading = f"tokens per example, before any cut: median {np.median(lengths):,.0f}, longest {longest:,}"
    return Group(Text(heading, "bold"), table)


def order(dataset: Dataset) -> RenderableType:
    table = Table(box=None, pad_edge=False)
    table.add_column("step", justify="right")
    table.add_column("training examples")
    for step in range(1, min(dataset.steps, STEPS_SHOWN) + 1):
        table.add_row(str(step), " ".join(map(str, dataset.batch(step))))
    more = dataset.steps - STEPS_SHOWN
    return (
        Group(table, Text(f"and {counted(more, 'more step')}; --json lists all", "dim"))
        if more > 0
        else table
    )
