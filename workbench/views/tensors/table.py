"""The printed table of tensors. It lays itself out, since Rich's own Table takes minutes for 100,000 rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from workbench.tensors.rows import TensorRow
from workbench.tensors.survey import Survey
from workbench.views.tensors.layout import fit, name_suffix
from workbench.views.tensors.names import one_line, shorten, width_of
from workbench.views.tensors.verdict import title, totals, verdict

_BOLD = Style(bold=True)
_DIM = Style(dim=True)
_RED = Style(color="red")
_MIN_NAME_WIDTH = 8
_LINES_PER_PAGE = 1000


@dataclass(frozen=True)
class TensorTable:
    """A Rich renderable of a survey: its title, a line for each row, the totals and the verdict."""

    survey: Survey
    rows: Sequence[TensorRow]
    """The survey's rows, or groups of them, in the order in which they are shown."""
    sort: str = "name"
    """The field that they are sorted by, whose column is shown however narrow the table is."""

    def _lines(self, width: int, is_plain: bool) -> Iterator[list[Segment]]:
        """Yield the headings, and the rows between two rules. A plain line has no styles, and is quicker."""
        names = [row.name for row in self.rows]
        suffixes = [name_suffix(row) for row in self.rows]
        longest = max(
            width_of(one_line(name)) + len(suffix) for name, suffix in zip(names, suffixes, strict=True)
        )
        layout = fit(self.survey, self.rows, width, longest, keep=self.sort)
        name_width = max(_MIN_NAME_WIDTH, min(longest, width - layout.width))
        reserved = 0
        if longest > name_width:  # names are cut to make room for a group's size, but not for "(tied)"
            reserved = max((len(name_suffix(row)) for row in self.rows if row.parts), default=0)
        short_names = shorten(names, name_width - reserved)

        gap = " " * layout.gap
        rule = [Segment("─" * (name_width + layout.width) + "\n", _DIM)]
        headings = [column.pad(column.heading, size) for column, size in layout.widths.items()]
        yield [Segment(gap.join(["name".ljust(name_width), *headings]).rstrip(), _BOLD), Segment.line()]
        yield rule

        with_errors = {finding.where for finding in self.survey.findings if finding.level == "error"}
        shown = [(column, size, layout.cells[column]) for column, size in layout.widths.items()]
        for index, (short_name, suffix) in enumerate(zip(short_names, suffixes, strict=True)):
            spare = name_width - width_of(short_name)
            if len(suffix) > spare:
                suffix = ""
            texts = [short_name, suffix.ljust(spare)]
            texts += [gap + column.pad(cells[index], size) for column, size, cells in shown]
            if is_plain:
                yield [Segment("".join(texts).rstrip() + "\n")]
            else:
                styles = [_RED if names[index] in with_errors else None, _DIM]
                styles += [column.style_of(cells[index]) for column, _, cells in shown]
                yield [*map(Segment, texts, styles), Segment.line()]
        yield rule

    def pages(self, console: Console, width: int) -> Iterator[Text | Segments]:
        """Yield the table in parts to print one by one, since Rich keeps in memory all of one `print`."""
        yield title(self.survey)
        if self.survey.diff_against:
            yield Text.assemble(("against ", "dim"), (one_line(self.survey.diff_against), "bold"))
        if self.rows:
            lines = self._lines(width, is_plain=console.color_system is None and not console.record)
            while page := list(chain.from_iterable(islice(lines, _LINES_PER_PAGE))):
                yield Segments(page)
            yield totals(self.survey)
        yield from verdict(self.survey)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        return self.pages(console, options.max_width)
