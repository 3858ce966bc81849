"""The end of a log, or the lines of it that match a search."""

import re
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from rich.cells import chop_cells
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from workbench.runs.lines import mapped
from workbench.runs.step_files import size_of
from workbench.tui.canvas import Line, Pager
from workbench.tui.pane import Searchable
from workbench.tui.watched import Watched
from workbench.views.text import counted, printable

LINES = 2000
LINE_LENGTH = 2000
SEARCHED_BYTES = 16 << 20
_TROUBLE = re.compile(r"(?i)\b(\w*error|traceback|skipped|nan|not finite)\b")


def _read(path: Path, search: str, count: int) -> list[str]:
    with mapped(path) as content:
        size = SEARCHED_BYTES if search else count * 200
        text = content[-size:].decode(errors="replace")
        starts_mid_line = len(content) > size
    lines = text.removesuffix("\n").split("\n") if text else []
    if starts_mid_line and len(lines) > 1:
        del lines[0]
    # A progress bar redraws itself after a carriage return; only its last state is worth showing.
    matching = deque((line for line in lines if search in line.lower()) if search else lines, count)
    return [printable(line.rstrip("\r").rpartition("\r")[2][:LINE_LENGTH]).expandtabs() for line in matching]


class LogLines(Pager):
    def __init__(self, watched: Watched) -> None:
        super().__init__(watched, classes="panel")
        self.search, self.choice, self._end = "", 0, 0
        self._read_from: object = None

    @property
    def paths(self) -> list[Path]:
        """The newest attempt's first."""
        return [
            path
            for attempt, job in reversed(self.watched.reader.jobs.items())
            for path in [
                *map(attempt.log, range(job.plan.get("world_size", 1))),
                *map(attempt.node_log, range(job.nodes)),
            ]
            if path == self.watched.reader.attempt.log(0) or size_of(path)
        ]

    @property
    def path(self) -> Path:
        return (
            (paths := self.paths)[self.choice % len(paths)]
            if self.choice
            else self.watched.reader.attempt.log(0)
        )

    def stamp(self) -> object:
        return size_of(self.path)

    def draw(self, width: int, height: int) -> Sequence[str | Line]:
        path = self.path
        if self._read_from != (source := (path, size_of(path), self.search, width, height, self.palette)):
            self._read_from = source
            lines = _read(path, self.search.lower(), LINES if self.can_focus else height)
            place = path.name + (
                f" of attempt {path.parent.name}" if len(self.watched.reader.jobs) > 1 else ""
            )
            found = f" · {counted(len(lines), 'line')} found" if self.search else ""
            self.entitle(Text.assemble(("log", "bold"), (f" {place}{found}", self.palette.muted)))
            self._wrapped = [piece for line in lines for piece in chop_cells(line, width) or [""]]
        return self._wrapped or self.notice(
            "No line matches" if self.search else "Nothing is logged", width, height
        )

    def redraw(self, width: int, height: int) -> None:
        follows = self.scroll_offset.y >= self._end
        super().redraw(width, height)
        self._end = max(len(self.lines) - height, 0)
        if follows:
            self.call_after_refresh(self.scroll_to, y=self._end, animate=False)

    def line(self, index: int) -> Line:
        if not isinstance(line := self.lines[index], str):
            return line
        text = Text(line, "" if self.can_focus else self.palette.muted)
        text.highlight_regex(_TROUBLE, self.palette.bad)
        if self.search:
            text.highlight_words([self.search], f"reverse {self.palette.orange}", case_sensitive=False)
        return text


class Log(Searchable):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "right",
            "file(1)",
            "file",
            key_display="←→",
            priority=True,
            tooltip="Another rank's, node's or attempt's log",
        ),
        Binding("left", "file(-1)", show=False, priority=True),
    ]

    def compose(self) -> ComposeResult:
        yield LogLines(self.watched)
        yield self.search

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return not self.search.has_focus if action == "file" else super().check_action(action, parameters)

    def show(self) -> None:
        self.query_one(LogLines).search = self.search.value
        super().show()

    def action_file(self, direction: int) -> None:
        self.query_one(LogLines).choice += direction
        self.show()
