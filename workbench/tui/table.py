"""A table with a cursor, which makes only the rows that are in view."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich.segment import Segment
from rich.text import Text
from textual import events
from textual.message import Message
from textual.strip import Strip

from workbench.tui.canvas import Line, Pager, clickable
from workbench.tui.cursor_list import CursorList
from workbench.views.plot import style_of

GAP = 2


@dataclass(frozen=True)
class TableColumn:
    key: str
    heading: str
    width: int
    is_number: bool = False
    need: int = 0
    """When the table is too narrow, the columns with the highest number go first."""
    widest: int = 0
    """Spare width is given to the columns in turn, each up to this."""


def fit(columns: Sequence[TableColumn], width: int) -> dict[TableColumn, int]:
    kept = list(columns)
    while (spare := width + GAP - sum(column.width + GAP for column in kept)) < 0 and len(kept) > 1:
        kept.remove(max(reversed(kept), key=lambda column: column.need))
    widths = {}
    for column in kept:
        widths[column] = max(column.width, min(column.widest, column.width + spare))
        spare -= widths[column] - column.width
    return widths


class Table(Pager, CursorList):
    """`draw` returns the rows, of any type. The heading stays on the first line."""

    sort, descending = "", False
    _notice: Sequence[Line] = ()

    class Moved(Message):
        pass

    def columns(self) -> Sequence[TableColumn]:
        raise NotImplementedError

    def cell(self, row: Any, key: str, width: int) -> Text:
        raise NotImplementedError

    def widest(self, key: str, least: int) -> int:
        """For a column of numbers, since a number that is cut is another number."""
        return max([least, *(self.cell(row, key, least).cell_len for row in self.lines)])

    def empty(self) -> str:
        return ""

    def action_choose(self) -> None:
        """Enter, or a click on the row that has the cursor."""

    def action_sort(self, key: str) -> None:
        """A click on a heading."""

    @property
    def row(self) -> Any:
        return self.lines[self.cursor] if self.cursor < len(self.lines) else None

    def redraw(self, width: int, height: int) -> None:
        before, self._strips = self.row, dict[int, Strip]()
        self.lines = self.draw(self.width, height)
        self.widths = fit(self.columns(), self.width - 1)
        self._notice = [] if self.lines else self.notice(self.empty(), self.width, height)
        self.resize_to(len(self.lines) + 1)
        # The cursor stays with its row when the order changes.
        index = self.lines.index(before) if before is not None and before in self.lines else self.cursor
        self.select(index, scroll=index != self.cursor)

    def select(self, index: int, scroll: bool = True) -> None:
        before, self.cursor = self.cursor, max(0, min(index, len(self.lines) - 1))
        if scroll and self.can_focus:
            self.scroll_to_cursor()
        for moved in (before, self.cursor) if before != self.cursor else ():
            self._strips.pop(moved, None)
            self.refresh_line(moved + 1)
        self.post_message(self.Moved())

    def on_click(self, event: events.Click) -> None:
        y = event.y - self.gutter.top
        if y > 0 and (index := self.scroll_offset.y + y - 1) < len(self.lines):
            if index == self.cursor:
                self.action_choose()
            else:
                self.select(index)

    def _joined(self, cells: Sequence[Text], lead: str = " ") -> Line:
        line = [Segment(lead, style_of(self.palette.blue))]
        for cell, (column, width) in zip(cells, self.widths.items(), strict=True):
            cell.truncate(width, overflow="ellipsis")
            cell.align("right" if column.is_number else "left", width)
            cell.pad_right(GAP)
            # Most cells have one style, and rendering a Text is most of the cost of a row.
            line += (
                Text.assemble(cell).render(self.app.console)
                if cell.spans
                else [Segment(cell.plain, style_of(cell.style))]
            )
        return line

    def _heading(self, column: TableColumn) -> Text:
        text = Text(column.heading, self.palette.muted)
        if column.key == self.sort:
            arrow = "↓" if self.descending else "↑"
            text = Text(arrow + column.heading if column.is_number else column.heading + arrow, "bold")
        return clickable(text, f"sort({column.key!r})")

    def render_line(self, y: int) -> Strip:
        index, width = self.scroll_offset.y + y - 1, self.size.width
        if not self.lines:
            return self.strip(self._notice[y] if y < len(self._notice) else [], width)
        if y == 0:
            return self.strip(self._joined([*map(self._heading, self.widths)]), width)
        if index >= len(self.lines):
            return self.strip([], width)
        if index not in self._strips:
            cells = [self.cell(self.lines[index], column.key, size) for column, size in self.widths.items()]
            lead, background = (
                ("▌", self.palette.selected) if index == self.cursor and self.can_focus else (" ", None)
            )
            self._strips[index] = self.strip(self._joined(cells, lead), width, background)
        return self._strips[index]
