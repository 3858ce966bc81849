"""The lines under the table: totals, and what is wrong."""

from collections.abc import Iterator

from rich.text import Text

from workbench.tensors.rows import distinct
from workbench.tensors.survey import Survey
from workbench.views.tensors.names import one_line
from workbench.views.text import LEVEL_STYLES, counted, size_text

MAX_LINES, MAX_EXAMPLES = 20, 3


def totals(survey: Survey) -> Text:
    total = survey.total()
    parts = [counted(total["tensors"], "tensor"), counted(total["parameters"], "parameter")]
    text = Text.assemble((" · ".join([*parts, size_text(total["bytes"])]), "bold"))
    if tied := len(survey.rows) - total["tensors"]:
        text.append(f" · {tied:,} tied, counted once", "dim")
    return text


def headline(survey: Survey) -> Text:
    if faults := sum(finding.level == "error" for finding in survey.findings):
        return Text.assemble((f"✗ {counted(faults, 'fault')}", "bold red"))
    return Text.assemble(("✓ No faults", "bold green"))


def verdict(survey: Survey) -> Iterator[Text]:
    """Findings that say the same share a line."""
    rows = distinct(survey.rows)
    if survey.cast:
        over, under = sum(row.measures.overflow for row in rows), sum(row.measures.underflow for row in rows)
        yield Text(
            f"In {survey.cast.element.short}, {counted(over, 'value')} would overflow and {under:,} vanish."
        )
    if survey.other:
        changes = [row.measures.change for row in rows if row.measures.change]
        moved = sum(change.moved for change in changes)
        yield Text(f"{moved:,} of {counted(len(changes), 'compared tensor')} moved.")
    places: dict[tuple[str, str], list[str]] = {}
    for finding in sorted(survey.findings, key=lambda finding: list(LEVEL_STYLES).index(finding.level)):
        places.setdefault((finding.level, finding.message), []).append(finding.where)
    for (level, message), names in list(places.items())[:MAX_LINES]:
        line = Text.assemble((f"{level}: ", LEVEL_STYLES[level]), one_line(message))
        if names[0]:
            line.append(": ").append(", ".join(map(one_line, names[:MAX_EXAMPLES])), "dim")
        if len(names) > MAX_EXAMPLES:
            line.append(f" and {len(names) - MAX_EXAMPLES:,} more")
        yield line
    if len(places) > MAX_LINES:
        yield Text(f"… and {len(places) - MAX_LINES:,} more; --json lists them all.", "dim")
    yield headline(survey).append("" if survey.has_faults else ": every value read is finite", "dim")
