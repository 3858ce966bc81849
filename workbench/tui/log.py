"""The end of rank 0's log."""

from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.widgets import Static

from workbench.views.text import literal

LINES = 300
LINE_LENGTH = 1000


class LogTail(VerticalScroll):
    DEFAULT_CSS = "LogTail { padding: 0 1; scrollbar-size: 0 1; color: $foreground-darken-2; }"
    BORDER_TITLE = "log"

    def compose(self) -> ComposeResult:
        yield Static()

    def show(self, lines: list[bytes]) -> None:
        # A progress bar redraws itself after a carriage return; only its last state is worth showing.
        shown = (
            line.rstrip(b"\r").rpartition(b"\r")[2][:LINE_LENGTH].decode(errors="replace") for line in lines
        )
        self.query_one(Static).update(literal("\n".join(shown)))
        if self.is_vertical_scroll_end:
            self.call_after_refresh(self.scroll_end, animate=False)

    def on_resize(self) -> None:
        self.call_after_refresh(self.scroll_end, animate=False)
