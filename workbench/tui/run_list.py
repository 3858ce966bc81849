"""The project's runs: choose some to open or overlay, or start one."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.worker import get_current_worker

from workbench.errors import WorkbenchError
from workbench.runs.curves import Curves
from workbench.runs.layout import Run, list_runs
from workbench.runs.reader import RunReader
from workbench.tui.canvas import Canvas, Line, spread
from workbench.tui.chart import Chart
from workbench.tui.keybar import KeyBar
from workbench.tui.launching import Launcher
from workbench.tui.pane import Searchable
from workbench.tui.run_table import RunTable
from workbench.tui.watched import Watched
from workbench.views.text import counted, inline, printable

RESCAN_POLLS = 6


class _Heading(Canvas):
    IS_BAR = True

    def draw(self, width: int, height: int) -> Iterator[Line]:
        pane, palette = self.screen.query_one(Runs), self.palette
        live = sum(run.reader.is_live for run in pane.table.runs.values())
        said = Text(counted(len(pane.table.runs), "run") + (f" · {live} live" if live else ""), palette.muted)
        if pane.launcher.underway:
            said = inline(f"{pane.launcher.underway[-1]}: checking settings and data…", palette.purple)
        yield spread(
            Text.assemble(("wb  ", f"bold {palette.blue}"), inline(pane.launcher.folder.parent.name, "bold")),
            said,
            width,
        )


class Runs(Searchable):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("N", "new", "new", tooltip="Start a run"),
        Binding("R", "resume(False)", "resume", tooltip="Resume this run"),
        Binding("F", "resume(True)", "fork", tooltip="Fork this run from its newest checkpoint"),
    ]

    def __init__(self, launcher: Launcher, open_runs: Callable[[Sequence[Curves]], None]) -> None:
        super().__init__(Watched([]))
        self.launcher, self.table = launcher, RunTable(self.watched, open_runs)

    def compose(self) -> ComposeResult:
        yield from (self.table, Chart(self.watched, has_legend=True), self.search)

    def show(self) -> None:
        self.table.search = self.search.value
        self.table.show()

    def on_table_moved(self) -> None:
        row, marked = self.table.row, self.table.marked
        self.watched.runs = marked + ([row] if row and row not in marked else [])
        self.watched.index = self.watched.runs.index(row) if row else 0
        self.query_one(Chart).show()

    def action_new(self) -> None:
        self.launcher.new()

    def action_resume(self, fork: bool) -> None:
        if self.table.row:
            self.launcher.resume(self.table.row.reader, fork)


class RunList(Screen[None]):
    def __init__(
        self, launcher: Launcher, known: Sequence[Curves], open_runs: Callable[[Sequence[Curves]], None]
    ) -> None:
        super().__init__()
        self.folder, self.pane = launcher.folder, Runs(launcher, open_runs)
        self.runs = self.pane.table.runs
        self.runs.update({run.reader.run.path.resolve(): run for run in known})
        self._unreadable: set[Path] = set()
        self._polls, self._stamp, self._is_scanning = count(1), object(), False

    def compose(self) -> ComposeResult:
        yield from (_Heading(self.pane.watched), self.pane, KeyBar(self.pane.watched))

    def on_screen_resume(self) -> None:
        self._rescan()
        self.show()

    def _rescan(self) -> None:
        if not self._is_scanning:
            self._is_scanning = True
            self.run_worker(self._scan, thread=True)

    def _scan(self) -> None:
        """In a thread, and the newest first: many long runs take a while to read."""
        worker = get_current_worker()
        for run in reversed(list_runs(self.folder.resolve())):
            if run.path not in self.runs and not worker.is_cancelled:
                try:
                    self.call_later(self._add, Curves(RunReader(run)))
                except (WorkbenchError, OSError) as error:
                    if run.path not in self._unreadable:
                        self._unreadable.add(run.path)
                        self.notify(printable(str(error)), severity="warning", markup=False)
        self.call_later(self._scanned)

    def _add(self, run: Curves) -> None:
        self.runs.setdefault(run.reader.run.path, run)

    def _scanned(self) -> None:
        self._is_scanning, self.pane.table.is_read = False, True
        for path in [path for path in self.runs if not Run(path).marker.exists()]:
            self.pane.table.forget(path)
        self._show_changes()

    def poll(self) -> None:
        if is_due := next(self._polls) % RESCAN_POLLS == 0:
            self._rescan()
        for run in self.runs.values():
            if is_due or run.reader.is_live:
                run.poll()
        self._show_changes()

    def _show_changes(self) -> None:
        runs = [(run, run.version, run.reader.outcome) for run in self.runs.values()]
        if self._stamp != (stamp := (runs, [*self.pane.launcher.underway], self.pane.table.is_read)):
            self._stamp = stamp
            self.show()

    def show(self) -> None:
        for widget in (self.query_one(_Heading), self.pane, self.query_one(KeyBar)):
            widget.show()
