"""The screen that lists a project's runs, from which they are opened, overlaid, started and resumed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.worker import get_current_worker

from workbench.errors import WorkbenchError
from workbench.runs.curves import Curves
from workbench.runs.layout import Run, list_runs
from workbench.runs.reader import RunReader
from workbench.tui.banner import status_text
from workbench.tui.canvas import Canvas, Line, left_and_right
from workbench.tui.chart import Chart
from workbench.tui.keybar import KeyBar
from workbench.tui.launching import Launcher
from workbench.tui.pane import SearchablePane
from workbench.tui.run_screen import POLLS_PER_RESCAN
from workbench.tui.table import CursorTable, TableColumn
from workbench.tui.watched import WatchedRuns
from workbench.views import evaluations, metrics, trials
from workbench.views.bars import sparkline
from workbench.views.runs import lead_headings, model_of, started, steps_of
from workbench.views.text import counted, inline, printable

OpenRuns = Callable[[Sequence[Curves], str | None], None]
"""Opens runs. Its second argument names the sweep, if they are to be shown as one."""


def _column_values(run: Curves) -> dict[str, Any]:
    """Return what a run is sorted by in each column."""
    reader = run.reader
    best = reader.best
    return {
        "name": reader.run.name,
        "status": reader.status,
        "objective": reader.objective,
        "step": reader.step,
        "lead": run.last(reader.lead_metric),
        "eval": run.last(f"eval_{reader.lead_metric}"),
        "best": best[reader.best_key] if best else None,
        "dtype": reader.job.plan.get("dtype") or "-",
        "started": reader.created,
        "model": model_of(reader),
        "trial": trials.assignments(run),
    }


class RunTable(CursorTable):
    """The table of runs. Each of its rows is a run's `Curves`."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "enter", "choose", "open", key_display="⏎", tooltip="Open this run, or overlay the marked ones"
        ),
        Binding("space", "mark", "mark", tooltip="Mark a run, to compare it"),
        Binding("w", "sweep", "sweep", tooltip="Overlay all the trials of this run's sweep"),
        Binding("s", "next_sort", "sort", show=False, tooltip="Sort by start, name, loss or evaluation"),
    ]
    sort_key = "started"
    descending = True

    def __init__(self, watched: WatchedRuns, open_runs: OpenRuns) -> None:
        super().__init__(watched, classes="panel")
        self.open_runs = open_runs
        self.search = ""
        self.runs: dict[Path, Curves] = {}
        """Every run that has been read, by its folder."""
        self.unreadable: set[Path] | None = None
        """The folders of the runs that the last search could not read. None until it has ended once."""
        self.marked: list[Curves] = []
        """The runs to overlay, in the order in which they were marked."""
        self._values: dict[Curves, dict[str, Any]] = {}

    def forget(self, path: Path) -> None:
        """Drop a run whose folder is gone."""
        gone = self.runs.pop(path)
        self.marked = [run for run in self.marked if run is not gone]

    def empty_message(self) -> str:
        if self.runs:
            return "No run matches"
        if self.unreadable is None:
            return "Reading…"
        if self.unreadable:
            return "No run here can be read. `wb runs list` says why."
        return "No runs yet. N starts one."

    def _matches_search(self, run: Curves) -> bool:
        words = [value for value in self._values[run].values() if isinstance(value, str)]
        return self.search.lower() in " ".join([*words, run.reader.lead_metric]).lower()

    def draw(self, width: int, height: int) -> Sequence[Curves]:
        self._values = {run: _column_values(run) for run in self.runs.values()}
        note = f"{len(self.marked)} marked: ⏎ overlays them" if self.marked else ""
        self.set_titles(self.title_with_note("runs", note))

        # A run whose value is missing or NaN cannot be ranked, and comes last in either direction.
        ranked = []
        unranked = []
        for run in filter(self._matches_search, self._values):
            value = self._values[run][self.sort_key]
            if value is None or value != value:
                unranked.append(run)
            else:
                ranked.append(run)
        ranked.sort(key=lambda run: self._values[run][self.sort_key], reverse=self.descending)
        return ranked + unranked

    def _longest(self, key: str) -> int:
        return max((len(values[key]) for values in self._values.values()), default=0)

    def columns(self) -> Sequence[TableColumn]:
        name = self._longest("name")
        model = self._longest("model")
        lead_heading, eval_heading = lead_headings(run.reader for run in self._values)
        trial = self._longest("trial")
        columns = [
            TableColumn("name", "  name", min(max(name, 5), 22) + 2, max_width=name + 2),
            TableColumn("status", "status", 10),
            TableColumn("objective", "objective", 10, dispensability=2),
            self.number_column("step", "step", 5),
            self.number_column("lead", lead_heading, len(lead_heading) + 1),
            self.number_column("eval", eval_heading, len(eval_heading) + 1),
            TableColumn("dtype", "dtype", 6, dispensability=5),
            TableColumn("started", "started", 12, dispensability=1),
            TableColumn("model", "model", min(max(model, 6), 24), dispensability=4, max_width=model),
            TableColumn("curve", "", 12, dispensability=3, max_width=60),
        ]
        if any(run.reader.best_key != "eval_loss" for run in self._values):
            columns.insert(6, replace(self.number_column("best", "best", 5), dispensability=1))
        if trial:
            columns.insert(1, TableColumn("trial", "trial", min(max(trial, 6), 18), max_width=trial))
        return columns

    def cell(self, row: Curves, key: str, width: int) -> Text:
        palette = self.palette
        reader = row.reader
        colour = palette.series(self.marked.index(row)) if row in self.marked else ""
        match key:
            case "name":
                mark = "■" if row in self.marked else " "
                return inline(f"{mark} {reader.run.name}", f"bold {colour}")
            case "status":
                return status_text(reader, palette)
            case "step":
                return Text(steps_of(reader))
            case "lead" | "eval":
                return Text(metrics.formatted(reader.lead_metric, self._values[row][key]))
            case "best":
                value = self._values[row][key]
                name = reader.best_key.removeprefix(evaluations.PREFIX)
                return Text("-") if value is None else inline(f"{name} {metrics.formatted(name, value)}")
            case "started":
                return Text(started(reader), palette.muted)
            case "curve":
                values = row.values(reader.lead_metric)
                return sparkline(values, width, colour or palette.faded(palette.blue), palette)
        return inline(self._values[row][key], palette.muted)

    def action_choose(self) -> None:
        """Overlay the marked runs, or else open the one under the cursor."""
        if self.marked:
            self.open_runs(self.marked, None)
        elif self.row:
            self.open_runs([self.row], None)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "sweep" or bool(self.row and trials.trial_of(self.row))

    def action_sweep(self) -> None:
        """Overlay the trials of the sweep that the run under the cursor belongs to."""
        sweep = trials.shared_sweep([self.row])
        runs = [run for run in self.runs.values() if trials.shared_sweep([run]) == sweep]
        self.open_runs(sorted(runs, key=lambda run: (run.reader.created, run.reader.run.name)), sweep)

    def action_mark(self) -> None:
        """Mark or unmark the run under the cursor, and move down."""
        run = self.row
        if run is None:
            return
        if run in self.marked:
            self.marked.remove(run)
        else:
            self.marked.append(run)
        self.show()
        self.action_move(1)

    def action_sort(self, key: str) -> None:
        if key == "curve":
            return
        if key == self.sort_key:
            self.descending = not self.descending
        else:
            self.descending = key == "started"  # the newest first
        self.sort_key = key
        self.show()

    def action_next_sort(self) -> None:
        """Sort by the next of the columns that are most often wanted."""
        keys = ["started", "name", "lead", "eval"]
        current = keys.index(self.sort_key) if self.sort_key in keys else -1
        self.action_sort(keys[(current + 1) % len(keys)])


class RunListPane(SearchablePane):
    """The table of runs, above a chart of the marked runs and the one under the cursor."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("N", "new", "new", tooltip="Start a run"),
        Binding("R", "resume", "resume", tooltip="Resume this run"),
        Binding("F", "fork", "fork", tooltip="Fork this run from its newest checkpoint"),
    ]

    def __init__(self, launcher: Launcher, open_runs: OpenRuns) -> None:
        super().__init__(WatchedRuns([]))
        self.launcher = launcher
        self.table = RunTable(self.watched, open_runs)

    def compose(self) -> ComposeResult:
        yield self.table
        yield Chart(self.watched, has_legend=True)
        yield self.search

    def show(self) -> None:
        self.table.search = self.search.value
        self.table.show()  # which posts `Moved`, and so draws the chart

    def on_cursor_table_moved(self) -> None:
        under_cursor = self.table.row
        runs = list(self.table.marked)
        if under_cursor and under_cursor not in runs:
            runs.append(under_cursor)
        self.watched.runs = runs
        self.watched.front_index = runs.index(under_cursor) if under_cursor else 0
        self.query_one(Chart).show()
        self.refresh_bindings()  # only a trial has the sweep's key

    def action_new(self) -> None:
        """Open the form that starts a run."""
        self.launcher.ask_to_start()

    def action_resume(self) -> None:
        """Open the form that resumes the run under the cursor."""
        if self.table.row:
            self.launcher.ask_to_resume(self.table.row.reader)

    def action_fork(self) -> None:
        """Open the form that forks the run under the cursor."""
        if self.table.row:
            self.launcher.ask_to_fork(self.table.row.reader)


class RunListHeading(Canvas):
    """The bar at the top: the project's name, and the number of runs or the launch that is under way."""

    IS_BAR = True

    def __init__(self, pane: RunListPane) -> None:
        super().__init__(pane.watched)
        self.pane = pane

    def _count(self) -> str:
        table = self.pane.table
        text = counted(len(table.runs), "run")
        if live := sum(run.reader.is_live for run in table.runs.values()):
            text += f" · {live} live"
        if table.unreadable:
            text += f" · {len(table.unreadable)} unreadable"
        return text

    def draw(self, width: int, height: int) -> Iterator[Line]:
        launcher = self.pane.launcher
        palette = self.palette
        project = Text.assemble(("wb  ", f"bold {palette.blue}"), inline(launcher.runs.parent.name, "bold"))
        if launcher.underway:
            state = inline(f"{launcher.underway[-1]}: checking settings and data…", palette.purple)
        else:
            state = Text(self._count(), palette.muted)
        yield left_and_right(project, state, width)


class RunListScreen(Screen[None]):
    """The screen of the list. It keeps searching the folder of runs for new and deleted ones."""

    def __init__(self, launcher: Launcher, already_read: Sequence[Curves], open_runs: OpenRuns) -> None:
        super().__init__()
        self.folder = launcher.runs
        self.pane = RunListPane(launcher, open_runs)
        self.runs = self.pane.table.runs
        self.runs.update({run.reader.run.path.resolve(): run for run in already_read})
        self._poll_count = 0
        self._is_scanning = False
        self._shown_state: object = None

    def compose(self) -> ComposeResult:
        yield RunListHeading(self.pane)
        yield self.pane
        yield KeyBar(self.pane.watched)

    def on_screen_resume(self) -> None:
        self._start_scan()
        self.show()

    def _start_scan(self) -> None:
        if not self._is_scanning:
            self._is_scanning = True
            self.run_worker(self._scan, thread=True)

    def _scan(self) -> None:
        """Read the runs that are not listed yet, the newest first. Long runs are slow, hence the thread."""
        worker = get_current_worker()
        already_reported = self.pane.table.unreadable or set()
        unreadable = set()
        for run in reversed(list_runs(self.folder.resolve())):
            if run.path in self.runs or worker.is_cancelled:
                continue
            try:
                self.call_later(self._add_run, Curves(RunReader(run)))
            except (WorkbenchError, OSError) as error:
                unreadable.add(run.path)
                if run.path not in already_reported:
                    self.notify(printable(str(error)), severity="warning", markup=False)
        self.call_later(self._end_scan, unreadable)

    def _add_run(self, run: Curves) -> None:
        self.runs.setdefault(run.reader.run.path, run)

    def _end_scan(self, unreadable: set[Path]) -> None:
        self._is_scanning = False
        self.pane.table.unreadable = unreadable
        for path in list(self.runs):
            if not Run(path).marker.exists():
                self.pane.table.forget(path)
        self._show_if_changed()

    def poll(self) -> None:
        """Read what the live runs have added, and now and then look at the others and for new ones."""
        self._poll_count += 1
        rescan_is_due = self._poll_count % POLLS_PER_RESCAN == 0
        if rescan_is_due:
            self._start_scan()
        for run in self.runs.values():
            if rescan_is_due or run.reader.is_live:
                run.poll()
        self._show_if_changed()

    def _show_if_changed(self) -> None:
        runs = [(run, run.version, run.reader.outcome) for run in self.runs.values()]
        state = runs, list(self.pane.launcher.underway), self.pane.table.unreadable
        if state != self._shown_state:
            self._shown_state = state
            self.show()

    def show(self) -> None:
        """Draw the screen again."""
        self.query_one(RunListHeading).show()
        self.pane.show()
        self.query_one(KeyBar).show()
