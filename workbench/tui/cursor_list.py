"""The keys and the scrolling that the dashboard's tables and the tensor browser's list share."""

from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.scroll_view import ScrollView


class CursorList(ScrollView, can_focus=True):
    """Rows that scroll under one line of headings, with a cursor. A subclass implements `select`."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", show=False),
        Binding("down,j", "move(1)", show=False),
        Binding("pageup", "page(-1)", show=False),
        Binding("pagedown", "page(1)", show=False),
        Binding("home", "page(-1000000)", show=False),
        Binding("end", "page(1000000)", show=False),
    ]
    cursor = 0
    """The index of the row under the cursor."""

    def select(self, index: int) -> None:
        """Put the cursor on this row, or on the nearest that there is."""
        raise NotImplementedError

    @property
    def rows_in_view(self) -> int:
        """How many rows fit under the headings."""
        return max(self.size.height - 1, 1)

    def scroll_to_cursor(self) -> None:
        """Scroll just far enough to bring the cursor into view."""
        top = min(self.cursor, max(self.scroll_offset.y, self.cursor - self.rows_in_view + 1))
        self.scroll_to(y=top, animate=False, immediate=True)

    def action_move(self, rows: int) -> None:
        """Move the cursor down by this many rows, or up if the number is negative."""
        self.select(self.cursor + rows)

    def action_page(self, pages: int) -> None:
        """Move the cursor by this many screenfuls."""
        self.select(self.cursor + pages * self.rows_in_view)
