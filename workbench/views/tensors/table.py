"""The table of tensors. It lays itself out: Rich's own Table takes minutes for 100,000 rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from workbench.tensors.rows import TensorRow
from workbench.tensors.survey import Survey
from workbench.views.tensors.layout import fit, label
from workbench.views.tensors.names import one_line, shorten, width_of
from workbench.views.tensors.verdict import totals, verdict

_DIM, _RED = Style(dim=True), Style(color="red")


@dataclass(frozen=True)
class TensorTable:
    survey: Survey
    rows: Sequence[TensorRow]
    sort: str = "name"

    def _lines(self, width: int, is_plain: bool) -> Iterator[list[Segment]]:
        names, labels = [row.name for row in self.rows], [label(row) for row in self.rows]
        longest = max(
            width_of(one_line(name)) + len(after) for name, after in zip(names, labels, strict=True)
        )
        layout = fit(self.survey, self.rows, width, longest, self.sort)
        room = max(8, min(longest, width - layout.width))
        group_label = max((len(after) for after in labels if "×" in after), default=0)
        fitted = shorten(names, room if longest <= room else room - group_label)
        gap, rule = " " * layout.gap, [Segment("─" * (room + layout.width) + "\n", _DIM)]
        headings = [column.pad(column.heading, size) for column, size in layout.widths.items()]
        yield [Segment(gap.join(["name".ljust(room), *headings]).rstrip(), Style(bold=True)), Segment.line()]
        yield rule
        faulty = {finding.where for finding in self.survey.findings if finding.level == "error"}
        shown = [(column, size, layout.cells[column]) for column, size in layout.widths.items()]
        for index, (name, after) in enumerate(zip(fitted, labels, strict=True)):
            spare = room - width_of(name)
            texts = [name, (after if len(after) <= spare else "").ljust(spare)]
            texts += [gap + column.pad(cells[index], size) for column, size, cells in shown]
            if is_plain:
                yield [Segment("".join(texts).rstrip() + "\n")]
            else:
                styles = [column.style_of(cells[index]) for column, _, cells in shown]
                colour = _RED if names[index] in faulty else None
                yield [*map(Segment, texts, [colour, _DIM, *styles]), Segment.line()]
        yield rule

    def pages(self, console: Console, width: int) -> Iterator[Text | Segments]:
        """Rich holds all that one `print` gives it, so a long table goes a page at a time."""
        survey = self.survey
        yield Text.assemble((one_line(survey.where), "bold"), (f"  {survey.kind}", "dim"))
        if survey.other:
            yield Text.assemble(("against ", "dim"), (one_line(survey.other), "bold"))
        if self.rows:
            lines = self._lines(width, is_plain=console.color_system is None and not console.record)
            while page := [segment for line in islice(lines, 1000) for segment in line]:
                yield Segments(page)
            yield totals(survey)
        yield from verdict(survey)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        return self.pages(console, options.max_width)
