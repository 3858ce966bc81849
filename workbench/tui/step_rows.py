"""The data rows of the step under the cursor, the worst first."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen

from workbench.errors import WorkbenchError
from workbench.runs import step_files
from workbench.tui.canvas import Line, Pager
from workbench.tui.dialogs import BACK
from workbench.tui.keybar import KeyBar
from workbench.tui.table import Table, TableColumn
from workbench.tui.watched import Watched
from workbench.views import metrics
from workbench.views.text import counted, inline, number

if TYPE_CHECKING:
    from workbench.views.row_texts import RowTexts

Row = dict[str, Any]
_NUMBERS = ("reward", "loss", "tokens")


def _place(row: Row) -> str:
    return f"{row['file']}:{row['line']}"


class _Rows(Table):
    texts: "RowTexts | None" = None
    trouble = ""
    keys: Sequence[str] = ()

    def empty(self) -> str:
        if self.watched.reader.is_external:
            return "Another trainer wrote this run, and recorded no rows"
        return f"This step's rows were not recorded{self.trouble and ', and '}{self.trouble}"

    def _read(self, step: int) -> list[Row]:
        reader = self.watched.reader
        for record in step_files.at(reader, "rows", step)[-1:]:
            lists = {key: values for key, values in record.items() if isinstance(values, list)}
            return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=False)]
        # A run from before rows were recorded: its order still follows from its seed.
        own = min(job.start_step for job in reader.jobs.values()) < step
        if not (self.texts and own and step <= self.texts.dataset.steps):
            return []
        examples = ((index, self.texts.dataset.train[index]) for index in self.texts.dataset.batch(step))
        return [{"index": index, "file": example.file, "line": example.line} for index, example in examples]

    def draw(self, width: int, height: int) -> Sequence[Row]:
        watched, step = self.watched, self.watched.cursor or 0
        rows = self._read(step)
        self.keys = [key for key in _NUMBERS if any(row.get(key) is not None for row in rows)]
        if self.keys and self.sort not in self.keys:
            self.sort, self.descending = self.keys[0], self.keys[0] != "reward"
        name = watched.metrics[0]
        about = (
            f" {counted(len(rows), 'row')} · {name} {metrics.written(name, watched.value(watched.run, name))}"
        )
        self.entitle(Text.assemble((f"step {step:,}", "bold"), (" ·" + about, self.palette.muted)))

        def rank(row: Row) -> tuple[bool, float]:
            value = row.get(self.sort) or 0
            return math.isfinite(value), -value if self.descending else value

        return sorted(rows, key=rank)

    def columns(self) -> Sequence[TableColumn]:
        longest = max((len(_place(row)) for row in self.lines), default=0)
        return [
            *(TableColumn(key, key, self.widest(key, 7), True) for key in self.keys),
            TableColumn("place", "file:line", max(min(longest, self.width // 3), 9)),
            TableColumn("text", "text", 20, widest=400),
        ]

    def cell(self, row: Row, key: str, width: int) -> Text:
        if key == "place":  # the line and the file's own name matter more than its folders
            return inline(
                place if len(place := _place(row)) <= width else "…" + place[1 - width :], self.palette.blue
            )
        if key == "text":
            return inline(self.texts.gist(row["index"]) if self.texts else "", self.palette.muted)
        value = row.get(key)
        if value is not None and not math.isfinite(value):
            return Text(number(value), f"bold {self.palette.bad}")
        return Text(number(value, 9 if key == "tokens" else 4), "bold" * (key == self.sort))

    def action_sort(self, key: str) -> None:
        if key in self.keys:
            self.sort, self.descending = key, key != self.sort or not self.descending
            self.show()
            self.select(0)


class _Example(Pager, can_focus=False):
    def __init__(self, rows: _Rows) -> None:
        super().__init__(rows.watched, classes="panel")
        self.rows = rows

    def draw(self, width: int, height: int) -> Sequence[Line]:
        row, texts, palette = self.rows.row, self.rows.texts, self.palette
        self.entitle(inline(_place(row) if row else "", "bold"))
        if row and texts:
            return self.lines_of(texts.whole(row["index"], palette), width)
        return self.notice(
            f"No text: {self.rows.trouble}" if row and self.rows.trouble else "", width, height
        )


class StepRows(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "right", "step(1)", "step", key_display="←→", priority=True, tooltip="The step before or after"
        ),
        Binding("left", "step(-1)", show=False, priority=True),
        Binding("s", "sort", "sort", tooltip="Sort by the next column"),
        Binding("space", "read(1)", "read on", tooltip="Scroll the row's text; b goes back"),
        Binding("b", "read(-1)", show=False),
        Binding("p", "app.picture", "picture"),
        BACK,
    ]

    def __init__(self, watched: Watched) -> None:
        super().__init__()
        self.watched, self.rows = watched, _Rows(watched, classes="panel")
        self.example = _Example(self.rows)

    def compose(self) -> ComposeResult:
        yield from (self.rows, self.example, KeyBar(self.watched))

    def on_mount(self) -> None:
        if self.watched.reader.job.data:
            self.run_worker(self._load_texts, thread=True, exit_on_error=False)

    def _load_texts(self) -> None:
        from workbench.views.row_texts import RowTexts  # slow to import, and seldom needed

        try:
            self.rows.texts = RowTexts(self.watched.reader.run, self.watched.reader.job)
        except (WorkbenchError, OSError) as error:
            self.rows.trouble = getattr(error, "message", str(error))
        self.call_later(self.rows.show)

    def on_table_moved(self) -> None:
        self.example.show()
        self.example.scroll_to(y=0, animate=False)

    def action_step(self, direction: int) -> None:
        run = self.watched.run
        index = run.index_of(self.watched.cursor or 0) + direction
        if 0 <= index < len(run.steps):
            self.watched.cursor = int(run.steps[index])
            self.rows.show()
            self.rows.select(0)

    def action_sort(self) -> None:
        if keys := self.rows.keys:
            self.rows.action_sort(keys[(keys.index(self.rows.sort) + 1) % len(keys)])

    def action_read(self, pages: int) -> None:
        self.example.scroll_to(
            y=self.example.scroll_y + pages * (self.example.size.height - 1), animate=False
        )
