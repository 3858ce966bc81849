"""The table of tensors. It lays itself out: Rich's own Table takes minutes for 100,000 rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.style import Style
from rich.text import Text

from workbench.tensors.rows import Row
from workbench.tensors.survey import Survey
from workbench.views.tensor_columns import HISTOGRAM, Column, columns
from workbench.views.tensor_names import one_line, shorten, width_of
from workbench.views.tensor_verdict import totals, verdict

UNLIMITED = 10_000
ROOMY_NAME, TIGHT_NAME = 48, 24
_LEAST_NEEDED_FIRST = ("count", "dtype", "changed", "mean", "min", "shape", "max", "std")


def room_for_histograms(width: int) -> bool:
    return width >= 110


def _label(row: Row) -> str:
    return " (tied)" if row.tied_to else f" ×{row.members}" if row.tensor is None else ""


@dataclass
class _Layout:
    cells: dict[Column, list[str]]
    widths: dict[Column, int]
    gap: int = 2

    @classmethod
    def of(cls, chosen: Sequence[Column], rows: Sequence[Row]) -> "_Layout":
        cells = {column: [column.text(row) for row in rows] for column in chosen}
        return cls(cells, {column: max(map(len, [column.heading, *cells[column]])) for column in chosen})

    @property
    def width(self) -> int:
        return sum(width + self.gap for width in self.widths.values())

    def drop(self, field: str) -> None:
        self.widths = {column: width for column, width in self.widths.items() if column.field != field}


@dataclass(frozen=True)
class TensorTable:
    survey: Survey
    rows: Sequence[Row]

    def _layout(self, width: int, longest: int) -> _Layout:
        extra = [HISTOGRAM] if any(row.measures.histogram for row in self.rows) else []
        if width >= 110:
            layout = _Layout.of(columns(self.survey, is_tight=False) + extra, self.rows)
            if layout.width + min(longest, ROOMY_NAME) <= width:
                return layout
        layout = _Layout.of(columns(self.survey, is_tight=True) + extra, self.rows)
        for field in ("zeros", "histogram"):
            if layout.width + min(longest, 36) > width:
                layout.drop(field)
        if layout.width + min(longest, 30) > width:
            layout.gap = 1
        # With nothing to count, the verdict says as much as the column would.
        is_finite = all(row.measures.stats.finite == row.measures.stats.count for row in self.rows)
        for field in ("nonfinite",) * is_finite + _LEAST_NEEDED_FIRST:
            if layout.width + min(longest, TIGHT_NAME) > width:
                layout.drop(field)
        return layout

    def _lines(self, width: int) -> Iterator[Segment]:
        labels = [_label(row) for row in self.rows]
        names = [row.name for row in self.rows]
        longest = max(
            4, *(width_of(one_line(name)) + len(label) for name, label in zip(names, labels, strict=True))
        )
        layout = self._layout(width, longest)
        room = max(8, min(longest, width - layout.width))
        group_label = max((len(label) for label in labels if "×" in label), default=0)
        fitted = shorten(names, room if longest <= room else room - group_label)
        gap, dim, red = " " * layout.gap, Style(dim=True), Style(color="red")
        headings = [column.pad(column.heading, size) for column, size in layout.widths.items()]
        yield Segment(gap.join(["name".ljust(room), *headings]).rstrip() + "\n", Style(bold=True))
        yield Segment("─" * (room + layout.width) + "\n", dim)
        faulty = {finding.where for finding in self.survey.findings if finding.level == "error"}
        shown = [(column, size, layout.cells[column]) for column, size in layout.widths.items()]
        for index, (name, label) in enumerate(zip(fitted, labels, strict=True)):
            spare = room - width_of(name)
            yield Segment(name, red if names[index] in faulty else None)
            yield Segment((label if len(label) <= spare else "").ljust(spare), dim)
            for column, size, cells in shown:
                style = column.style_of(cells[index])
                yield Segment(gap + column.pad(cells[index], size), Style.parse(style) if style else None)
            yield Segment.line()
        yield Segment("─" * (room + layout.width) + "\n", dim)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        survey = self.survey
        title = Text.assemble((one_line(survey.where), "bold"), (f"  {survey.kind}", "dim"))
        yield title
        if survey.other:
            yield Text.assemble(("against ", "dim"), (one_line(survey.other), "bold"))
        if self.rows:
            yield from self._lines(options.max_width)
            yield totals(survey)
        yield from verdict(survey)
