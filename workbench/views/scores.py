"""Shows what `wb eval` found: a model's measures, a comparison, the classes, and some wrong cases."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from workbench.scoring.classes import ClassReport
from workbench.scoring.comparison import Comparison
from workbench.scoring.rows import ScoredRow
from workbench.views.text import counted, inline, number

CONFUSIONS_SHOWN = 5
MAX_CHARACTERS = 300
"""A longer prompt, reference or completion loses its middle."""

_JUDGED_BY = {
    "score": "its score",
    "implicit_reward": "its implicit reward, against the model that the run began from",
    "log_probability": "the log-probability of the whole completion",
}
"""Explains the values of `judged_by`. One that is not here is printed by its own name."""
_VERDICT_STYLES = {"better": "green", "worse": "red"}


def _fixed(value: float, sign: str = "") -> str:
    return f"{value:{sign}.3f}" if math.isfinite(value) else "-"


def judged_by_line(judged_by: str) -> str:
    """Say how the preference between two completions was read."""
    return f"judged by {_JUDGED_BY.get(judged_by, judged_by.replace('_', ' '))}"


def scores_line(means: Mapping[str, float]) -> str:
    """List the mean of each score."""
    return ", ".join(f"{name} {_fixed(mean)}" for name, mean in means.items())


def cut_line(cut: int, count: int, max_new_tokens: int) -> str:
    """Say how many completions hit the token limit."""
    line = f"{cut:,} of {counted(count, 'completion')} hit the limit of {counted(max_new_tokens, 'token')}"
    return f"{line}; --max-new-tokens raises it" if cut else line


def summary_lines(summary: Mapping[str, Any]) -> list[str]:
    """Put one model's JSON into words."""
    lines = [f"{summary['model']} in {summary['dtype']}, on {summary['data']}"]
    if "loss" in summary:
        lines.append(
            f"loss {summary['loss']:.4f}, perplexity {number(summary['perplexity'], 5)}, "
            f"over {summary['tokens']:,} tokens of {summary['examples']:,} examples"
        )
    if "teacher_kl" in summary:
        lines.append(f"KL(teacher ‖ model) {number(summary['teacher_kl'], 4)} a token")
    if "ranked_right" in summary:
        good, bad = number(summary["good_reward"]), number(summary["bad_reward"])
        lines.append(
            f"mean reward {good} if good and {bad} if bad; "
            f"a good completion beats a bad one {summary['ranked_right']:.1%} of the time"
        )
    if "pairs" in summary:
        accuracy = (
            f"accuracy {summary['accuracy']:.1%} over {summary['pairs']:,} pairs, "
            f"mean margin {number(summary['margin'])}"
        )
        if summary["ties"]:
            accuracy += f"; {summary['ties']:,} tied, which count as wrong"
        method = judged_by_line(summary["judged_by"])
        if "accuracy_per_token" in summary:
            method += f"; by its mean per token, {summary['accuracy_per_token']:.1%}"
        lines += [accuracy, method]
    if summary.get("metrics"):
        lines.append(scores_line(summary["metrics"]))
    if "cut" in summary:
        count = summary.get("examples") or summary["pairs"]
        lines.append(cut_line(summary["cut"], count, summary["max_new_tokens"]))
    return lines


def _table(*headings: str, on_left: Sequence[int] = (0,)) -> Table:
    """Make a table whose first column folds, so that a narrow terminal never cuts a number."""
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 1))
    for index, heading in enumerate(headings):
        justify: Any = "left" if index in on_left else "right"
        table.add_column(heading, justify=justify, no_wrap=index > 0, overflow="fold")
    return table


def comparison_table(
    names: Sequence[str],
    summaries: Sequence[Mapping[str, Any]],
    comparisons: Mapping[str, Sequence[Comparison]],
) -> Table:
    """Tabulate each measure of each model. `comparisons` has, by measure, one for each later model."""
    table = _table("", "mean", "change", "95% interval", "gained", "lost", "verdict", on_left=(0, 6))
    for metric, against_first in comparisons.items():
        means = [_fixed({**summary, **summary.get("metrics", {})}[metric]) for summary in summaries]
        table.add_row(inline(metric, "bold"))
        table.add_row(inline(f" {names[0]}"), means[0])
        for name, mean, comparison in zip(names[1:], means[1:], against_first, strict=True):
            table.add_row(
                inline(f" {name}"),
                mean,
                _fixed(comparison.difference, "+"),
                f"{_fixed(comparison.low, '+')}, {_fixed(comparison.high, '+')}",
                f"{comparison.better:,}",
                f"{comparison.worse:,}",
                Text(comparison.verdict, _VERDICT_STYLES.get(comparison.verdict, "")),
            )
    return table


def classes_table(report: ClassReport) -> RenderableType:
    """Tabulate each class's precision and recall, and below them the commonest confusions."""
    classes = _table("class", "rows", "predicted", "precision", "recall")
    for each in report.classes:
        precision = "-" if each.precision is None else _fixed(each.precision)
        classes.add_row(
            inline(each.label), f"{each.rows:,}", f"{each.predicted:,}", precision, _fixed(each.recall)
        )
    if not report.confusions:
        return classes
    confusions = _table("class", "taken for", "rows", on_left=(0, 1))
    confusions.columns[1].no_wrap = False
    for confusion in report.confusions[:CONFUSIONS_SHOWN]:
        given = Text("(no class)", "dim") if confusion.predicted is None else inline(confusion.predicted)
        confusions.add_row(inline(confusion.reference), given, f"{confusion.rows:,}")
    if (more := len(report.confusions) - CONFUSIONS_SHOWN) > 0:
        return Group(classes, "", confusions, Text(f"and {more:,} more; --json lists all", "dim"))
    return Group(classes, "", confusions)


def shortened(text: str) -> Text:
    """Put a text on one line, without its middle if it is long."""
    if len(text) <= MAX_CHARACTERS:
        return inline(text)
    half = MAX_CHARACTERS // 2
    return Text.assemble(inline(text[:half]), (" ... ", "dim"), inline(text[-half:]))


def wrong_rows(rows: Sequence[ScoredRow], metric: str) -> list[ScoredRow]:
    """Return the rows that score below 1, the lowest first."""
    return sorted((row for row in rows if row.scores.get(metric, 1) < 1), key=lambda row: row.scores[metric])


def wrong_cases(rows: Sequence[ScoredRow], metric: str, limit: int) -> RenderableType | None:
    """Show up to `limit` rows that score below 1, the lowest first. Return None if there are none."""
    wrong = wrong_rows(rows, metric)
    if not wrong or not limit:
        return None
    heading = f"{len(wrong):,} of {counted(len(rows), 'row')} wrong by {metric}"
    if len(wrong) > limit:
        heading += f"; here are {limit:,}, and --predictions FILE writes all"
    parts: list[RenderableType] = [inline(heading, "bold")]
    for row in wrong[:limit]:
        texts = Table.grid(padding=(0, 2))
        texts.add_column(style="dim", no_wrap=True)
        texts.add_column(overflow="fold")
        texts.add_row("  prompt", shortened(row.prompt))
        if row.reference is not None:
            texts.add_row("  reference", shortened(row.reference))
        texts.add_row("  completion", shortened(row.completion or ""))
        parts += [inline(f"{row.file}:{row.line}" + (", cut at the token limit" if row.cut else "")), texts]
    return Group(*parts)
