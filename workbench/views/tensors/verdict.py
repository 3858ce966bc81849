"""The lines around the table of tensors: its title, its totals, and what is wrong."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from workbench.findings import Finding
from workbench.tensors.rows import distinct
from workbench.tensors.survey import Survey
from workbench.views.tensors.names import one_line
from workbench.views.text import LEVEL_STYLES, counted, size_text

MAX_LINES = 20
MAX_NAMES_IN_LINE = 3


def title(survey: Survey) -> Text:
    """Name the checkpoint and its format."""
    return Text.assemble((one_line(survey.where), "bold"), (f"  {survey.kind}", "dim"))


def totals(survey: Survey) -> Text:
    """Give the number of tensors, of parameters and of bytes."""
    total = survey.total()
    parts = [
        counted(total["tensors"], "tensor"),
        counted(total["parameters"], "parameter"),
        size_text(total["bytes"]),
    ]
    text = Text.assemble((" · ".join(parts), "bold"))
    tied = len(survey.rows) - total["tensors"]
    if tied:
        text.append(f" · {tied:,} tied, counted once", "dim")
    return text


def headline(survey: Survey) -> Text:
    """Say how many errors were found."""
    errors = sum(finding.level == "error" for finding in survey.findings)
    if errors:
        return Text.assemble((f"✗ {counted(errors, 'error')}", "bold red"))
    return Text.assemble(("✓ No errors", "bold green"))


def _group_by_code(findings: Sequence[Finding]) -> list[list[Finding]]:
    """Group the findings that have the same code, errors first. One without a code stays on its own."""
    levels = list(LEVEL_STYLES)
    groups: dict[object, list[Finding]] = {}
    for finding in sorted(findings, key=lambda finding: levels.index(finding.level)):
        groups.setdefault(finding.code or finding, []).append(finding)
    return list(groups.values())


def _group_line(group: Sequence[Finding]) -> Text:
    """Give the message that a group of findings shares, and the first few of their places."""
    first = group[0]
    line = Text.assemble((f"{first.level}: ", LEVEL_STYLES[first.level]), one_line(first.message))
    if first.place:
        places = [one_line(str(finding.place)) for finding in group[:MAX_NAMES_IN_LINE]]
        line.append(": ").append(", ".join(places), "dim")
    if len(group) > MAX_NAMES_IN_LINE:
        line.append(f" and {len(group) - MAX_NAMES_IN_LINE:,} more")
    return line


def verdict(survey: Survey) -> Iterator[Text]:
    """Yield the lines that end the table: totals for --cast and --diff, the findings, and the error count."""
    rows = distinct(survey.rows)
    if survey.cast_to:
        overflow = counted(sum(row.measures.overflow for row in rows), "value")
        underflow = sum(row.measures.underflow for row in rows)
        yield Text(f"In {survey.cast_to.element.short}, {overflow} would overflow and {underflow:,} vanish.")
    if survey.diff_against:
        changes = [row.measures.change for row in rows if row.measures.change]
        moved = sum(change.moved for change in changes)
        yield Text(f"{moved:,} of {counted(len(changes), 'compared tensor')} moved.")

    groups = _group_by_code(survey.findings)
    for group in groups[:MAX_LINES]:
        yield _group_line(group)
    if len(groups) > MAX_LINES:
        yield Text(f"… and {len(groups) - MAX_LINES:,} more; --json lists them all.", "dim")

    last_line = headline(survey)
    if not survey.has_errors:
        last_line.append(": every value read is finite", "dim")
    yield last_line
