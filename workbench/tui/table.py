"""A sortable table with a cursor. It makes only the rows that are in view, so it can have any number."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich.segment import Segment
from rich.text import Text
from textual import events
from textual.message import Message
from textual.strip import Strip

from workbench.tui.canvas import Line, ScrollingCanvas, clickable
from workbench.tui.cursor_list import CursorList
from workbench.views.plot import style_of

GAP = 2
"""The blank cells between two columns."""


@dataclass(frozen=True)
class TableColumn:
    """A column of a `CursorTable`, and how it gives way when the table is narrow."""

    key: str
    """What `CursorTable.cell` and `action_sort` know the column by."""
    heading: str
    min_width: int
    is_number: bool = False
    """Whether it is aligned to the right."""
    dispensability: int = 0
    """When the table is too narrow, the column with the highest number is dropped first."""
    max_width: int = 0
    """Spare width is given to the columns from the left, each up to this."""


def _fit(columns: Sequence[TableColumn], width: int) -> dict[TableColumn, int]:
    """Choose the columns that fit into `width`, and give each its width."""
    kept = list(columns)

    def spare_width() -> int:
        return width - sum(column.min_width for column in kept) - GAP * (len(kept) - 1)

    while spare_width() < 0 and len(kept) > 1:
        kept.remove(max(reversed(kept), key=lambda column: column.dispensability))  # of equals, the rightmost
    spare = spare_width()
    widths = {}
    for column in kept:
        extra = max(min(column.max_width - column.min_width, spare), 0)
        widths[column] = column.min_width + extra
        spare -= extra
    return widths


class CursorTable(ScrollingCanvas, CursorList):
    """A table whose headings stay on the first line.

    A subclass returns its rows from `draw`, in order and of any type, and implements `columns` and `cell`.
    """

    sort_key = ""
    """The key of the column whose heading has the arrow. It is for `draw` to sort the rows."""
    descending = False
    _empty_notice: Sequence[Line] = ()

    class Moved(Message):
        """The cursor has moved, or the rows under it were drawn again."""

    def columns(self) -> Sequence[TableColumn]:
        """List the columns from the left. It is called after `draw`, so it can look at `self.lines`."""
        raise NotImplementedError

    def cell(self, row: Any, key: str, width: int) -> Text:
        """Write a row's cell in the column `key`. What exceeds `width` is cut off."""
        raise NotImplementedError

    def empty_message(self) -> str:
        """Return what to say in place of the table when it has no rows."""
        return ""

    def action_choose(self) -> None:
        """Act on Enter, or on a click on the row that already has the cursor."""

    def action_sort(self, key: str) -> None:
        """Sort by a column, or reverse the order if it is the same. A click on its heading calls this."""

    def number_column(self, key: str, heading: str, min_width: int) -> TableColumn:
        """Make a column that is as wide as its widest cell, since a number that is cut is another number."""
        widths = [self.cell(row, key, min_width).cell_len for row in self.lines]
        return TableColumn(key, heading, max([min_width, *widths]), is_number=True)

    @property
    def row(self) -> Any:
        """The row under the cursor, or None if there are no rows."""
        return self.lines[self.cursor] if self.cursor < len(self.lines) else None

    def row_to_follow(self) -> Any:
        """Return the row that the cursor is to stay with when the order changes, or None to stay in place."""
        return self.row

    def redraw(self, width: int, height: int) -> None:
        previous_row = self.row_to_follow()
        self._row_strips: dict[int, Strip] = {}
        self.lines = self.draw(self.text_width, height)
        self._widths = _fit(self.columns(), self.text_width - 1)  # one cell is for the cursor's mark
        self._empty_notice = [] if self.lines else self.notice(self.empty_message(), self.text_width, height)
        self.repaint(len(self.lines) + 1)
        index = self.cursor
        if previous_row is not None and previous_row in self.lines:
            index = self.lines.index(previous_row)
        self.select(index, scroll=index != self.cursor)

    def select(self, index: int, scroll: bool = True) -> None:
        previous = self.cursor
        self.cursor = max(0, min(index, len(self.lines) - 1))
        if scroll and self.can_focus:
            self.scroll_to_cursor()
        if self.cursor != previous:
            for changed in (previous, self.cursor):
                self._row_strips.pop(changed, None)
                self.refresh_line(changed + 1)
        self.post_message(self.Moved())

    def on_click(self, event: events.Click) -> None:
        y = event.y - self.gutter.top
        index = self.scroll_offset.y + y - 1
        if y <= 0 or index >= len(self.lines):  # a heading has an action of its own
            return
        if index == self.cursor:
            self.action_choose()
        else:
            self.select(index)

    def _joined(self, cells: Sequence[Text], mark: str = " ") -> Line:
        line = [Segment(mark, style_of(self.palette.blue))]
        for cell, (column, width) in zip(cells, self._widths.items(), strict=True):
            cell.truncate(width, overflow="ellipsis")
            cell.align("right" if column.is_number else "left", width)
            cell.pad_right(GAP)
            if cell.spans:
                line += Text.assemble(cell).render(self.app.console)
            else:  # most cells have one style, and rendering a Text would be most of the cost of a row
                line.append(Segment(cell.plain, style_of(cell.style)))
        return line

    def _heading(self, column: TableColumn) -> Text:
        text = Text(column.heading, self.palette.muted)
        if column.key == self.sort_key:
            arrow = "↓" if self.descending else "↑"
            text = Text(arrow + column.heading if column.is_number else column.heading + arrow, "bold")
        return clickable(text, f"sort({column.key!r})")

    def _row_strip(self, index: int) -> Strip:
        cells = [self.cell(self.lines[index], column.key, width) for column, width in self._widths.items()]
        if index == self.cursor and self.can_focus:
            return self.to_strip(self._joined(cells, "▌"), self.size.width, self.palette.selected)
        return self.to_strip(self._joined(cells), self.size.width)

    def render_line(self, y: int) -> Strip:
        width = self.size.width
        if not self.lines:
            return self.to_strip(self._empty_notice[y] if y < len(self._empty_notice) else [], width)
        if y == 0:
            return self.to_strip(self._joined([self._heading(column) for column in self._widths]), width)
        index = self.scroll_offset.y + y - 1
        if index >= len(self.lines):
            return self.to_strip([], width)
        if index not in self._row_strips:
            self._row_strips[index] = self._row_strip(index)
        return self._row_strips[index]
