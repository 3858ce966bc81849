"""The widgets of the evals view: the table of held-out rows, and the texts of the row under its cursor."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from rich.table import Table
from rich.text import Text
from textual.binding import Binding, BindingType

from workbench.runs.reader import RunReader
from workbench.scoring.rows import LOSS, ScoredRow
from workbench.tui.canvas import Canvas, Line
from workbench.tui.dialogs import TextScreen
from workbench.tui.held_out_files import Loaded
from workbench.tui.table import CursorTable, TableColumn
from workbench.views import evaluations, held_out
from workbench.views.held_out import ListedRow, RowListing, RowPart
from workbench.views.palette import Palette
from workbench.views.text import CUT, cut_note, inline, number

MAX_CHARACTERS = 20_000
"""How much of each text the page of one row shows."""
LABEL_WIDTH = 10
MIN_WIDTH_FOR_SOURCE = 110
TITLE_MARGIN = 4
"""The cells of a border that a title cannot use."""


def _why_no_rows(reader: RunReader) -> str:
    if reader.is_external:
        return "Another trainer wrote this run, and recorded no held-out rows."
    if "eval" in reader.job.refusals:
        return "This run has no held-out rows. data.eval or data.eval_fraction gives a run some."
    if reader.is_live and not reader.evaluations:
        return "Waiting for the first evaluation. E asks for one now."
    if not reader.evaluations:
        return "This run was never evaluated. train.eval_every says how often a run is."
    command = f"wb eval run:{reader.run.name} --metric exact --predictions rows.jsonl"
    return f"This run's evaluations have no rows, which an older wb did not keep.\n`{command}` writes them."


def _shortened(name: str, width: int) -> str:
    """Keep the end of a long name, which is what tells files and runs apart."""
    return name if len(name) <= width else "…" + name[1 - max(width, 2) :]


def _source(row: ScoredRow, width: int) -> str:
    return _shortened(f"{row.file}:{row.line}", width)


class HeldOutTable(CursorTable):
    """The table of an evaluation's rows. Each of its rows is a `ListedRow`."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "choose", "read", key_display="⏎", tooltip="Read the row's texts in full")
    ]
    loaded: Loaded | None = None
    is_loading = False
    has_marks = True

    def empty_message(self) -> str:
        if self.loaded:
            return self.loaded.error or ("No row matches" if self.loaded.wanted.search else "No rows")
        return "Reading…" if self.is_loading else _why_no_rows(self.watched.reader)

    def _titles(self, loaded: Loaded, listing: RowListing, width: int) -> tuple[Text, Text]:
        step = loaded.wanted.file.step
        name = "baseline" if step == 0 else f"step {step:,}"
        if step == evaluations.starred_step(self.watched.run):
            name += " ★ best"
        notes = [f"{listing.measure} {number(listing.mean, 3)}", *listing.counts()]
        if loaded.wanted.search:
            notes.append(f"{len(loaded.rows):,} found")
        subtitle = ""
        if against := loaded.wanted.against:
            is_other_run = against.path.parent != loaded.wanted.file.path.parent
            result = (f" at step {against.step:,}" if is_other_run else "") + f": {listing.flips()}"
            room = width - len("against ") - len(result)
            subtitle = f"against {_shortened(self.against_name, room)}{result}"
        elif loaded.wanted.against_name:
            subtitle = f"against {loaded.wanted.against_name}: no rows to compare with"
        elif listing.measures == [LOSS]:
            subtitle = "eval.metrics: [exact] in wb.yaml adds completions and scores"
        note = Text(" · " + held_out.joined_to_fit(notes, width - len(name) - 3), self.palette.muted)
        return Text.assemble((name, "bold"), note), inline(subtitle, self.palette.text)

    def draw(self, width: int, height: int) -> Sequence[ListedRow]:
        if self.loaded is None or self.loaded.listing is None:
            self.set_titles(Text("held-out rows", "bold"))
            return []
        self.set_titles(*self._titles(self.loaded, self.loaded.listing, self.size.width - TITLE_MARGIN))
        return self.loaded.rows

    def row_to_follow(self) -> ListedRow | None:
        # Until the user picks a row, the cursor stays with the worst, whichever that is.
        return self.row if self.cursor else None

    def columns(self) -> Sequence[TableColumn]:
        listing = self.loaded.listing if self.loaded else None
        if not listing or not self.lines:
            return [TableColumn("prompt", "prompt", 1)]
        columns = []
        if listing.is_graded or listing.comparison:
            columns.append(TableColumn("outcome", "", 8))
        # The word says all that there is to say about a score of 0 or 1.
        if any(listed.row.value(listing.measure) not in (0, 1) for listed in self.lines) or not columns:
            width = max(min(len(listing.measure), 12), 8)
            columns.append(TableColumn("value", listing.measure, width, is_number=True))
        if self.text_width >= MIN_WIDTH_FOR_SOURCE:
            columns.append(TableColumn("source", "file:line", 18))
        row = self.lines[0].row
        texts = [key for key in ("prompt", "reference", "completion") if getattr(row, key) is not None]
        spare = self.text_width - 1 - sum(column.min_width + 2 for column in columns)
        return columns + [TableColumn(key, key, max((spare + 2) // len(texts) - 2, 6)) for key in texts]

    def cell(self, row: ListedRow, key: str, width: int) -> Text:
        palette = self.palette
        assert self.loaded and self.loaded.listing
        listing, scored = self.loaded.listing, row.row
        match key:
            case "outcome":
                outcome = listing.outcome(row)
                good, bad = (held_out.RIGHT, held_out.GAINED), (held_out.WRONG, held_out.LOST)
                colour = (
                    palette.green if outcome in good else palette.bad if outcome in bad else palette.yellow
                )
                return Text(outcome, colour)
            case "value":
                value = scored.value(listing.measure)
                return Text(number(value, 3), palette.of_value(value, ""))
            case "source":
                return inline(_source(scored, width), palette.blue)
            case "prompt":
                start = listing.preamble
                return inline(
                    ("…" if start else "") + scored.prompt[start : start + 2 * width], palette.muted
                )
            case "reference":
                against = scored.completion if self.has_marks else None
                return held_out.glimpse(scored.reference or "", against, palette.green, palette, width)
        mark = Text.assemble((f"{CUT} ", palette.yellow)) if scored.cut else Text()
        against = scored.reference if self.has_marks else None
        room = width - len(mark)
        return mark.append_text(
            held_out.glimpse(scored.completion or "", against, palette.bad, palette, room)
        )

    @property
    def against_name(self) -> str:
        """The name of what the rows are compared with, if anything."""
        return self.loaded.wanted.against_name if self.loaded else ""

    def values(self, row: ScoredRow) -> list[str]:
        """Write a row's scores and its loss, beginning with the one that orders the table."""
        assert self.loaded and self.loaded.listing
        return held_out.values_of_row(row, self.loaded.listing.measure)

    def parts(self, palette: Palette) -> list[RowPart]:
        """Return the texts of the row under the cursor."""
        if not (self.row and self.loaded):
            return []
        return list(held_out.parts_of(self.row, self.against_name, palette, self.has_marks))

    def action_choose(self) -> None:
        """Open a page with the texts of the row under the cursor."""
        if self.row:
            title = inline(f"{self.row.row.file}:{self.row.row.line}").plain
            values = RowPart("scores", " · ".join(self.values(self.row.row)), "")
            self.app.push_screen(TextScreen(title, partial(_row_page, [values, *self.parts(self.palette)])))


def _row_page(parts: Sequence[RowPart], palette: Palette) -> Table:
    table = Table.grid(padding=(0, 2, 1, 0), expand=True)
    table.add_column(width=LABEL_WIDTH, overflow="fold")
    table.add_column(ratio=1, overflow="fold")
    for part in parts:
        table.add_row(inline(part.label, palette.muted), part.in_full(palette, MAX_CHARACTERS))
    return table


def _shares(needs: Sequence[int], lines: int) -> list[int]:
    """Divide lines evenly among texts, and give to the longer ones what the shorter do not need."""
    shares = [0] * len(needs)
    for done, index in enumerate(sorted(range(len(needs)), key=needs.__getitem__)):
        shares[index] = max(min(needs[index], lines // (len(needs) - done)), 1)
        lines -= shares[index]
    return shares


class HeldOutDetail(Canvas):
    """The texts of the row under the table's cursor. Each gets its share of the lines, however long."""

    def __init__(self, table: HeldOutTable) -> None:
        super().__init__(table.watched, classes="panel")
        self.table = table

    def _wrapped(self, part: RowPart, width: int, max_lines: int) -> tuple[Sequence[Text], bool]:
        """Return as much around a text's focus as fits, and whether that is all of it."""
        palette = self.palette
        room = width * max_lines
        # Line breaks are shown as ↵ before any text is given up for them.
        one_line = False
        while True:
            text = Text.assemble(part.written(palette, room, one_line))
            if part.is_cut:
                text.append(" ").append_text(cut_note(palette.yellow))
            lines = text.wrap(self.app.console, width, overflow="fold", tab_size=4)
            if len(lines) <= max_lines or room <= 1:
                return list(lines)[:max_lines], room >= len(part.text)
            if one_line:
                room = min(room, len(part.text)) * 7 // 8
            one_line = True

    def _show_values(self, listed: ListedRow, width: int, is_abridged: bool) -> None:
        """Put the row's values into the top border, and those that it is compared with into the bottom."""
        table, muted = self.table, self.palette.muted
        title = Text.assemble(inline(_source(listed.row, width // 2), "bold"), (" · ", muted))
        title.append(held_out.joined_to_fit(table.values(listed.row), width - title.cell_len), muted)
        notes = ["⏎ shows more"] if is_abridged else []
        if listed.other:
            first, *rest = table.values(listed.other)
            notes += [f"{_shortened(table.against_name, width // 3)}: {first}", *rest]
        self.set_titles(title, Text(held_out.joined_to_fit(notes, width), muted))

    def draw(self, width: int, height: int) -> list[Line]:
        palette = self.palette
        listed = self.table.row
        if listed is None:
            self.set_titles(Text())
            return []
        parts = self.table.parts(palette)
        label_width = min(max(LABEL_WIDTH, *(len(part.label) for part in parts)), 2 * LABEL_WIDTH)
        text_width = max(width - label_width - 4, 1)
        needs = [len(self._wrapped(part, text_width, height)[0]) for part in parts]
        lines: list[Line] = []
        is_abridged = False
        for part, share in zip(parts, _shares(needs, height), strict=True):
            wrapped, is_whole = self._wrapped(part, text_width, share)
            is_abridged |= not is_whole
            for index, line in enumerate(wrapped):
                label = inline("" if index else part.label, palette.muted)
                label.truncate(label_width, overflow="ellipsis", pad=True)
                lines.append(Text.assemble(" ", label, "  ", line))

        self._show_values(listed, width - TITLE_MARGIN, is_abridged)
        return lines[:height]
