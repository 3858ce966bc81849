"""The screen with the data rows of one step, the worst first. It leads from a spike to its cause."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen

from workbench.errors import WorkbenchError
from workbench.runs import step_files
from workbench.tui.canvas import Line, ScrollingCanvas
from workbench.tui.dialogs import BACK
from workbench.tui.keybar import KeyBar
from workbench.tui.table import CursorTable, TableColumn
from workbench.tui.watched import WatchedRuns
from workbench.views import metrics
from workbench.views.text import counted, inline, number

if TYPE_CHECKING:
    from workbench.views.row_texts import RowTexts

DataRow = dict[str, Any]
"""An example's `index` in the training set, its `file` and `line`, and any of `_NUMBER_KEYS`."""
_NUMBER_KEYS = ("reward", "loss", "tokens")


def _file_and_line(row: DataRow) -> str:
    return f"{row['file']}:{row['line']}"


class RowTable(CursorTable):
    """The table of the rows of the step under the charts' cursor."""

    texts: "RowTexts | None" = None
    """Decodes the rows. It is None until it has loaded, or if it cannot."""
    why_no_texts = ""
    number_keys: Sequence[str] = ()
    """Those of `_NUMBER_KEYS` that this step's rows have."""

    def empty_message(self) -> str:
        if self.watched.reader.is_external:
            return "Another trainer wrote this run, and recorded no rows"
        if self.why_no_texts:
            return f"This step's rows were not recorded, and {self.why_no_texts}"
        return "This step's rows were not recorded"

    def _rows_of(self, step: int) -> list[DataRow]:
        reader = self.watched.reader
        if records := step_files.at(reader, "rows", step):
            columns = {key: values for key, values in records[-1].items() if isinstance(values, list)}
            return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=False)]

        # With no record, the rows still follow from the run's seed. That does not hold for the steps that a
        # fork has copied, which the first run may have trained on other data.
        is_copied = step <= min(job.start_step for job in reader.jobs.values())
        if not self.texts or is_copied or step > self.texts.dataset.steps:
            return []
        rows = []
        for index in self.texts.dataset.batch(step):
            example = self.texts.dataset.train[index]
            rows.append({"index": index, "file": example.file, "line": example.line})
        return rows

    def draw(self, width: int, height: int) -> Sequence[DataRow]:
        watched = self.watched
        step = watched.cursor or 0
        rows = self._rows_of(step)
        self.number_keys = [key for key in _NUMBER_KEYS if any(row.get(key) is not None for row in rows)]
        if self.number_keys and self.sort_key not in self.number_keys:
            self.sort_key = self.number_keys[0]
            self.descending = self.sort_key != "reward"  # the worst first

        lead = watched.metrics[0]
        value = metrics.formatted(lead, watched.value(watched.run, lead))
        note = f"· {counted(len(rows), 'row')} · {lead} {value}"
        self.set_titles(self.title_with_note(f"step {step:,}", note))
        return sorted(rows, key=self._rank)

    def _rank(self, row: DataRow) -> tuple[bool, float]:
        """Return a row's sort key. A value that is not finite comes first in either direction."""
        value = row.get(self.sort_key) or 0
        return math.isfinite(value), -value if self.descending else value

    def columns(self) -> Sequence[TableColumn]:
        longest = max((len(_file_and_line(row)) for row in self.lines), default=0)
        return [
            *(self.number_column(key, key, 7) for key in self.number_keys),
            TableColumn("source", "file:line", max(min(longest, self.text_width // 3), 9)),
            TableColumn("text", "text", 20, max_width=400),
        ]

    def cell(self, row: DataRow, key: str, width: int) -> Text:
        if key == "source":
            source = _file_and_line(row)
            if len(source) > width:  # the line and the file's own name matter more than its folders
                source = "…" + source[1 - width :]
            return inline(source, self.palette.blue)
        if key == "text":
            return inline(self.texts.one_line(row["index"]) if self.texts else "", self.palette.muted)
        value = row.get(key)
        if value is not None and not math.isfinite(value):
            return Text(number(value), f"bold {self.palette.bad}")
        digits = 9 if key == "tokens" else 4
        return Text(number(value, digits), "bold" if key == self.sort_key else "")

    def action_sort(self, key: str) -> None:
        if key not in self.number_keys:
            return
        self.descending = not self.descending if key == self.sort_key else True
        self.sort_key = key
        self.show()
        self.select(0)


class ExampleText(ScrollingCanvas, can_focus=False):
    """The full text of the row under the table's cursor."""

    def __init__(self, table: RowTable) -> None:
        super().__init__(table.watched, classes="panel")
        self.table = table

    def draw(self, width: int, height: int) -> Sequence[Line]:
        row = self.table.row
        self.set_titles(inline(_file_and_line(row) if row else "", "bold"))
        if row and self.table.texts:
            return self.lines_of(self.table.texts.full_text(row["index"], self.palette), width)
        if row and self.table.why_no_texts:
            return self.notice(f"No text: {self.table.why_no_texts}", width, height)
        return []


class StepRowsScreen(ModalScreen[None]):
    """Shows the rows of the step under the cursor. Going to another step moves that cursor too."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "right", "step(1)", "step", key_display="←→", priority=True, tooltip="The step before or after"
        ),
        Binding("left", "step(-1)", show=False, priority=True),
        Binding("s", "sort", "sort", tooltip="Sort by the next column"),
        Binding("space", "scroll_text(1)", "scroll text", tooltip="Scroll the row's text; b goes back"),
        Binding("b", "scroll_text(-1)", show=False),
        Binding("p", "app.picture", "picture"),
        BACK,
    ]

    def __init__(self, watched: WatchedRuns) -> None:
        super().__init__()
        self.watched = watched
        self.table = RowTable(watched, classes="panel")
        self.example = ExampleText(self.table)

    def compose(self) -> ComposeResult:
        yield self.table
        yield self.example
        yield KeyBar(self.watched)

    def on_mount(self) -> None:
        if self.watched.reader.job.data:  # another trainer's run has none
            self.run_worker(self._load_texts, thread=True, exit_on_error=False)

    def _load_texts(self) -> None:
        from workbench.views.row_texts import RowTexts  # slow to import, and seldom needed

        try:
            self.table.texts = RowTexts.of_run(self.watched.reader.run, self.watched.reader.job)
        except WorkbenchError as error:
            self.table.why_no_texts = error.message
        except OSError as error:
            self.table.why_no_texts = str(error)
        self.call_later(self.table.show)

    def on_cursor_table_moved(self) -> None:
        self.example.show()
        self.example.scroll_to(y=0, animate=False)

    def action_step(self, direction: int) -> None:
        """Go to the next or the previous recorded step."""
        run = self.watched.run
        index = run.index_of(self.watched.cursor or 0) + direction
        if 0 <= index < len(run.steps):
            self.watched.cursor = int(run.steps[index])
            self.table.show()
            self.table.select(0)

    def action_sort(self) -> None:
        """Sort by the next column of numbers."""
        if keys := self.table.number_keys:
            self.table.action_sort(keys[(keys.index(self.table.sort_key) + 1) % len(keys)])

    def action_scroll_text(self, pages: int) -> None:
        """Scroll the row's text by this many pages, which overlap by a line."""
        y = self.example.scroll_y + pages * (self.example.size.height - 1)
        self.example.scroll_to(y=y, animate=False)
