"""The evals view: the held-out rows of one evaluation, the wrong ones first, and the rows that flipped.

An evaluation may be tens of megabytes, so it is read and sorted in a thread. The view goes on showing the
last one, under that one's own title, until the next is ready.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import ClassVar

from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from workbench.errors import WorkbenchError
from workbench.runs.curves import Curves
from workbench.runs.reader import RunReader
from workbench.scoring.rows import LOSS, ScoredRow, read_rows
from workbench.tui.canvas import Canvas, Line
from workbench.tui.dialogs import TextScreen
from workbench.tui.pane import SearchablePane
from workbench.tui.table import CursorTable, TableColumn
from workbench.tui.watched import WatchedRuns
from workbench.views import evaluations, held_out, trials
from workbench.views.held_out import ListedRow, RowListing, RowPart
from workbench.views.palette import Palette
from workbench.views.text import CUT, cut_note, inline, number

FILES_KEPT = 4
"""How many evaluations' rows stay in memory."""
MAX_CHARACTERS = 20_000
"""How much of each text the page of one row shows."""
LABEL_WIDTH = 10
MIN_WIDTH_FOR_SOURCE = 110
BASELINE, PREVIOUS = "baseline", "the one before"


@dataclass(frozen=True)
class _RowsFile:
    """One evaluation's file. A resume may write it anew, which changes `modified`."""

    step: int
    path: Path
    modified: int


def _files_of(run: Curves) -> dict[int, Path]:
    files: dict[int, Path] = run.cached("evaluation files", run.reader.evaluation_files)
    return files


def _file_until(run: Curves, step: float) -> _RowsFile | None:
    """Return the run's last evaluation up to `step` that has its rows."""
    for each, path in reversed(_files_of(run).items()):
        if each <= step:
            try:
                return _RowsFile(each, path, path.stat().st_mtime_ns)
            except OSError:  # it was deleted since it was listed
                continue
    return None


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


@dataclass(frozen=True)
class _Wanted:
    """All that the list of rows depends on."""

    file: _RowsFile
    against: _RowsFile | None
    against_name: str
    measures: tuple[str, ...]
    search: str


@dataclass(frozen=True)
class _Loaded:
    """What the thread made of a `_Wanted`: a listing with the rows that match the search, or an error."""

    wanted: _Wanted
    listing: RowListing | None = None
    rows: list[ListedRow] = field(default_factory=list)
    error: str = ""


class HeldOutTable(CursorTable):
    """The table of an evaluation's rows. Each of its rows is a `ListedRow`."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "choose", "read", key_display="⏎", tooltip="Read the row's texts in full")
    ]
    loaded: _Loaded | None = None
    is_loading = False
    has_marks = True

    def empty_message(self) -> str:
        if self.loaded:
            return self.loaded.error or ("No row matches" if self.loaded.wanted.search else "No rows")
        return "Reading…" if self.is_loading else _why_no_rows(self.watched.reader)

    def _titles(self, loaded: _Loaded, listing: RowListing) -> tuple[Text, Text]:
        step = loaded.wanted.file.step
        name = "baseline" if step == 0 else f"step {step:,}"
        if step == evaluations.best_step(self.watched.run):
            name += " ★ best"
        notes = [f"{listing.measure} {number(listing.mean, 3)}", listing.counts()]
        if loaded.wanted.search:
            notes.append(f"{len(loaded.rows):,} found")
        subtitle = ""
        if against := loaded.wanted.against:
            where = loaded.wanted.against_name
            if self.watched.is_overlay and against.path.parent != loaded.wanted.file.path.parent:
                where += f" at step {against.step:,}"
            subtitle = f"against {where}: {listing.flips()}"
        elif loaded.wanted.against_name:
            subtitle = f"against {loaded.wanted.against_name}: no rows to compare with"
        elif listing.measures == [LOSS]:
            subtitle = "eval.metrics: [exact] in wb.yaml adds completions and scores"
        note = inline(" · " + " · ".join(notes), self.palette.muted)
        return Text.assemble((name, "bold"), note), inline(subtitle, self.palette.text)

    def draw(self, width: int, height: int) -> Sequence[ListedRow]:
        if self.loaded is None or self.loaded.listing is None:
            self.set_titles(Text("held-out rows", "bold"))
            return []
        self.set_titles(*self._titles(self.loaded, self.loaded.listing))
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
                source = f"{scored.file}:{scored.line}"
                return inline(source if len(source) <= width else "…" + source[1 - width :], palette.blue)
            case "prompt":
                return inline(scored.prompt[: 2 * width], palette.muted)
            case "reference":
                against = scored.completion if self.has_marks else None
                return held_out.glimpse(scored.reference or "", against, palette.green, palette, width)
        mark = Text.assemble((f"{CUT} ", palette.yellow)) if scored.cut else Text()
        against = scored.reference if self.has_marks else None
        room = width - len(mark)
        return mark.append_text(
            held_out.glimpse(scored.completion or "", against, palette.bad, palette, room)
        )

    def parts(self, palette: Palette) -> list[RowPart]:
        """Return the texts of the row under the cursor."""
        if not (self.row and self.loaded):
            return []
        return list(held_out.parts_of(self.row, self.loaded.wanted.against_name, palette, self.has_marks))

    def action_choose(self) -> None:
        """Open a page with the texts of the row under the cursor."""
        if self.row:
            title = inline(f"{self.row.row.file}:{self.row.row.line}").plain
            self.app.push_screen(TextScreen(title, partial(_row_page, self.parts(self.palette))))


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

        values = held_out.values_of_row(listed.row)
        title = Text.assemble(
            inline(f"{listed.row.file}:{listed.row.line}", "bold"), inline(f" · {values}", palette.muted)
        )
        notes = []
        if listed.other and self.table.loaded:
            notes.append(f"{self.table.loaded.wanted.against_name}: {held_out.values_of_row(listed.other)}")
        if is_abridged:
            notes.append("⏎ shows more")
        self.set_titles(title, inline(" · ".join(notes), palette.muted))
        return lines[:height]


class EvalsPane(SearchablePane):
    """The evals view. It has the class `-empty` while there is no row to show."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "right",
            "later",
            "step",
            key_display="←→",
            priority=True,
            tooltip="An earlier or later evaluation",
        ),
        Binding("left", "earlier", show=False, priority=True),
        Binding("b", "best", "best", tooltip="The best step's evaluation"),
        Binding("c", "compare", "compare", tooltip="Compare with another run, the baseline, the one before"),
        Binding("m", "measure", "metric", tooltip="Order by the next score, or by the loss"),
        Binding("d", "toggle_marks", "marks", show=False, tooltip="Mark the differences, or not"),
        Binding(
            "escape", "clear", "newest", key_display="esc", tooltip="Clear the search, or follow the run"
        ),
    ]

    def __init__(self, watched: WatchedRuns) -> None:
        super().__init__(watched)
        self.table = HeldOutTable(watched, classes="panel")
        self.detail = HeldOutDetail(self.table)
        self._chosen_measure = ""
        self._comparison_index = 0
        self._read = lru_cache(FILES_KEPT)(self._read_file)

    @staticmethod
    def _read_file(file: _RowsFile) -> list[ScoredRow]:
        return read_rows(file.path)

    def compose(self) -> ComposeResult:
        yield self.table
        yield self.detail
        yield self.search

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        # While the user types a search, the arrow keys belong to that.
        return action not in ("earlier", "later") or not self.search.has_focus

    def _comparisons(self) -> list[Curves | str | None]:
        """List what the rows can be compared with. The first is the default."""
        others = [run for run in self.watched.runs if run is not self.watched.run]
        return [*others, None, BASELINE, PREVIOUS]

    def _against(self, step: int) -> tuple[_RowsFile | None, str]:
        """Return the evaluation to compare this step's with, and its name."""
        choices = self._comparisons()
        choice = choices[self._comparison_index % len(choices)]
        if isinstance(choice, Curves):
            name = choice.reader.run.name
            if trials.shared_sweep(self.watched.runs):
                name = trials.assignments(choice)
            return _file_until(choice, self.watched.evaluated_step), name
        if choice is None:
            return None, ""
        file = _file_until(self.watched.run, 0 if choice == BASELINE and step else step - 1)
        if file is None:
            return None, choice
        return file, f"step {file.step:,}" if file.step else BASELINE

    def _wanted(self) -> _Wanted | None:
        run = self.watched.run
        first_step = min(_files_of(run), default=0)
        file = _file_until(run, max(self.watched.evaluated_step, first_step))
        if file is None:
            return None
        # A score says which rows are wrong, so the loss is the measure only by choice, or for want of one.
        charted = [
            name.removeprefix(evaluations.PREFIX) for name in (self.watched.metric, run.reader.best_key)
        ]
        measures = self._chosen_measure, *(name for name in charted if name != LOSS)
        return _Wanted(file, *self._against(file.step), measures, self.search.value)

    def _load(self, wanted: _Wanted) -> None:
        try:
            against = self._read(wanted.against) if wanted.against else []
            listing = held_out.list_rows(self._read(wanted.file), against, wanted.measures)
        except (WorkbenchError, OSError) as error:
            loaded = _Loaded(wanted, error=inline(error).plain)
        else:
            rows = listing.rows
            if wanted.search:
                rows = [listed for listed in rows if held_out.matches(listed.row, wanted.search)]
            loaded = _Loaded(wanted, listing, rows)
        self.call_later(self._take, loaded)

    def _take(self, loaded: _Loaded) -> None:
        self.table.loaded = loaded
        self.table.is_loading = False
        self.show()

    def change_key(self) -> object:
        return self._wanted()

    def show(self) -> None:
        """Draw what is loaded, and start to load what is wanted if that is something else."""
        table = self.table
        wanted = self._wanted()
        if table.loaded and (
            wanted is None or wanted.file.path.parent != table.loaded.wanted.file.path.parent
        ):
            table.loaded = None  # another run's rows must not stand under this run's name
        # One is loaded at a time, so that holding down a key skips evaluations and queues none.
        if wanted and not table.is_loading and (table.loaded is None or table.loaded.wanted != wanted):
            table.is_loading = True
            self.run_worker(partial(self._load, wanted), thread=True)
        self.set_class(not (table.loaded and table.loaded.rows), "-empty")
        table.show()  # which posts `Moved`, and so draws the detail

    def on_cursor_table_moved(self) -> None:
        self.detail.show()

    def _show_until(self, step: float) -> None:
        self.watched.evaluated_step = step
        self.show()

    def action_earlier(self) -> None:
        """Go back to the previous evaluation, if there is one."""
        if (wanted := self._wanted()) and (earlier := _file_until(self.watched.run, wanted.file.step - 1)):
            self._show_until(earlier.step)

    def action_later(self) -> None:
        """Go on to the next evaluation, and after the last follow the run again."""
        if wanted := self._wanted():
            later = (step for step in _files_of(self.watched.run) if step > wanted.file.step)
            self._show_until(next(later, math.inf))

    def action_best(self) -> None:
        """Go to the evaluation of the best step."""
        step = evaluations.best_step(self.watched.run)
        if step in _files_of(self.watched.run):
            self._show_until(step)
        else:
            self.notify("This run has no best step with rows.")

    def action_compare(self) -> None:
        """Compare with the next of: each other run, nothing, the baseline, and the evaluation before."""
        self._comparison_index = (self._comparison_index + 1) % len(self._comparisons())
        self.show()

    def action_measure(self) -> None:
        """Order the rows by the next measure."""
        if listing := self.table.loaded and self.table.loaded.listing:
            measures = listing.measures
            current = self._chosen_measure if self._chosen_measure in measures else listing.measure
            self._chosen_measure = measures[(measures.index(current) + 1) % len(measures)]
            self.table.select(0)
            self.show()

    def action_toggle_marks(self) -> None:
        """Take the marks off the differences, or put them back."""
        self.table.has_marks = not self.table.has_marks
        self.show()

    def action_clear(self) -> None:
        """Close the search if it is open. Otherwise go to the worst row of the newest evaluation."""
        if self.search.display:
            super().action_clear()
        else:
            self.table.select(0)
            self._show_until(math.inf)
