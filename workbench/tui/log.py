"""The log view: the end of one of a run's logs, or the lines of it that match a search."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from rich.cells import chop_cells
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from workbench.runs.lines import mapped, size_of
from workbench.tui.canvas import Line, ScrollingCanvas
from workbench.tui.pane import SearchablePane
from workbench.tui.watched import WatchedRuns
from workbench.views.text import counted, printable

MAX_LINES = 2000
MAX_LINE_LENGTH = 2000
BYTES_PER_LINE = 200
"""A generous guess, from which it follows how much of a log's end is read."""
SEARCHED_BYTES = 16 << 20
_ALARMING_WORDS = re.compile(r"(?i)\b(\w*error|traceback|skipped|nan|not finite)\b")


def _as_shown(line: str) -> str:
    # A progress bar redraws itself after a carriage return, and only its last state is worth showing.
    last_state = line.rstrip("\r").rpartition("\r")[2]
    return printable(last_state[:MAX_LINE_LENGTH]).expandtabs()


def _read_end(path: Path, search: str, count: int) -> list[str]:
    """Return a log's last `count` lines. With `search`, return the last that hold it, in any letter case."""
    size = SEARCHED_BYTES if search else count * BYTES_PER_LINE
    with mapped(path) as content:
        text = content[-size:].decode(errors="replace")
        starts_mid_line = len(content) > size
    lines = text.removesuffix("\n").split("\n") if text else []
    if starts_mid_line and len(lines) > 1:
        del lines[0]
    if search:
        search = search.lower()
        lines = [line for line in lines if search in line.lower()]
    return [_as_shown(line) for line in lines[-count:]]


class LogLines(ScrollingCanvas):
    """A log, which follows its end unless the user has scrolled up.

    One that cannot take the focus is the overview's preview: it is muted, and reads only what fits.
    """

    def __init__(self, watched: WatchedRuns) -> None:
        super().__init__(watched, classes="panel")
        self.search = ""
        self.log_index = 0
        """Which of the run's logs is shown. It wraps around, and 0 is rank 0's in the newest attempt."""
        self._end_offset = 0
        self._wrapped_lines: list[str] = []
        self._read_from: object = None

    def _all_logs(self) -> list[Path]:
        """List the logs that are not empty, the newest attempt's first. Its rank 0's is always listed."""
        reader = self.watched.reader
        paths = []
        for attempt, job in reversed(reader.jobs.items()):
            paths += [attempt.log(rank) for rank in range(job.plan.get("world_size", 1))]
            paths += [attempt.node_log(node) for node in range(job.nodes)]
        return [path for path in paths if path == reader.attempt.log(0) or size_of(path)]

    @property
    def path(self) -> Path:
        """The log that is shown."""
        if self.log_index == 0:  # the usual case, which is spared a look at every rank's log at each poll
            return self.watched.reader.attempt.log(0)
        paths = self._all_logs()
        return paths[self.log_index % len(paths)]

    def change_key(self) -> object:
        return size_of(self.path)

    def draw(self, width: int, height: int) -> Sequence[str | Line]:
        path = self.path
        inputs = path, size_of(path), self.search, width, height, self.palette
        if inputs != self._read_from:
            self._read_from = inputs
            lines = _read_end(path, self.search, MAX_LINES if self.can_focus else height)
            note = path.name
            if len(self.watched.reader.jobs) > 1:
                note += f" of attempt {path.parent.name}"
            if self.search:
                note += f" · {counted(len(lines), 'line')} found"
            self.set_titles(self.title_with_note("log", note))
            self._wrapped_lines = []
            for line in lines:
                self._wrapped_lines += chop_cells(line, width) or [""]
        if not self._wrapped_lines:
            return self.notice("No line matches" if self.search else "Nothing is logged", width, height)
        return self._wrapped_lines

    def redraw(self, width: int, height: int) -> None:
        was_at_end = self.scroll_offset.y >= self._end_offset
        super().redraw(width, height)
        self._end_offset = max(len(self.lines) - height, 0)
        if was_at_end:
            self.call_after_refresh(self.scroll_to, y=self._end_offset, animate=False)

    def line(self, index: int) -> Line:
        """Highlight a line, which is put off until it comes into view."""
        line = self.lines[index]
        if not isinstance(line, str):  # part of a notice
            return line
        text = Text(line, "" if self.can_focus else self.palette.muted)
        text.highlight_regex(_ALARMING_WORDS, self.palette.bad)
        if self.search:
            text.highlight_words([self.search], f"reverse {self.palette.orange}", case_sensitive=False)
        return text


class LogPane(SearchablePane):
    """The log view."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "right",
            "next_log(1)",
            "file",
            key_display="←→",
            priority=True,
            tooltip="Another rank's, node's or attempt's log",
        ),
        Binding("left", "next_log(-1)", show=False, priority=True),
    ]

    def compose(self) -> ComposeResult:
        yield LogLines(self.watched)
        yield self.search

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "next_log":  # while the user types a search, the arrow keys belong to that
            return not self.search.has_focus
        return super().check_action(action, parameters)

    def show(self) -> None:
        self.query_one(LogLines).search = self.search.value
        super().show()

    def action_next_log(self, direction: int) -> None:
        """Show the run's next or previous log."""
        self.query_one(LogLines).log_index += direction
        self.show()
