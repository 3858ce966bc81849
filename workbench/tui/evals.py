"""The evals view: the held-out rows of one evaluation, the wrong ones first, and the rows that flipped.

An evaluation may be tens of megabytes, so it is read and sorted in a thread. The view goes on showing the
last one, under that one's own title, until the next is ready.
"""

import math
from functools import lru_cache, partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from workbench.errors import WorkbenchError
from workbench.runs.curves import Curves
from workbench.scoring.rows import LOSS, ScoredRow, read_rows
from workbench.tui.blaming import ask_to_blame
from workbench.tui.held_out_files import Loaded, RowsFile, Wanted, file_until, files_of
from workbench.tui.held_out_table import HeldOutDetail, HeldOutTable
from workbench.tui.pane import SearchablePane
from workbench.tui.watched import WatchedRuns
from workbench.views import evaluations, held_out, trials
from workbench.views.text import inline

FILES_KEPT = 4
"""How many evaluations' rows stay in memory."""
BASELINE, PREVIOUS = "baseline", "the one before"


class EvalsPane(SearchablePane):
    """The evals view. It has the class `-empty` while there is no row to show."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "right",
            "later",
            "step",
            key_display="←→",
            priority=True,
            tooltip="An earlier or later evaluation",
        ),
        Binding("left", "earlier", show=False, priority=True),
        Binding("w", "blame", "blame", tooltip="Find the training rows that taught this completion"),
        Binding("c", "compare", "compare", tooltip="Compare with another run, the baseline, the one before"),
        Binding("b", "best", "best", tooltip="The best step's evaluation"),
        Binding("m", "measure", "metric", tooltip="Order by the next score, or by the loss"),
        Binding("d", "toggle_marks", "marks", show=False, tooltip="Mark the differences, or not"),
        Binding(
            "escape", "clear", "newest", key_display="esc", tooltip="Clear the search, or follow the run"
        ),
    ]

    def __init__(self, watched: WatchedRuns) -> None:
        super().__init__(watched)
        self.table = HeldOutTable(watched, classes="panel")
        self.detail = HeldOutDetail(self.table)
        self._chosen_measure = ""
        self._comparison_index = 0
        self._read = lru_cache(FILES_KEPT)(self._read_file)

    @staticmethod
    def _read_file(file: RowsFile) -> list[ScoredRow]:
        return read_rows(file.path)

    def compose(self) -> ComposeResult:
        yield self.table
        yield self.detail
        yield self.search

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        # While the user types a search, the arrow keys belong to that.
        return action not in ("earlier", "later") or not self.search.has_focus

    def _comparisons(self) -> list[Curves | str | None]:
        """List what the rows can be compared with. The first is the default."""
        others = [run for run in self.watched.runs if run is not self.watched.run]
        if self.watched.sweep:  # the closest rival is the trial that came furthest
            others.sort(key=lambda run: -run.reader.step)
        return [*others, None, BASELINE, PREVIOUS]

    def _against(self, step: int) -> tuple[RowsFile | None, str]:
        """Return the evaluation to compare this step's with, and its name."""
        choices = self._comparisons()
        choice = choices[self._comparison_index % len(choices)]
        if isinstance(choice, Curves):
            name = choice.reader.run.name
            if trials.shared_sweep(self.watched.runs):
                name = trials.assignments(choice)
            return file_until(choice, self.watched.evaluated_step), name
        if choice is None:
            return None, ""
        file = file_until(self.watched.run, 0 if choice == BASELINE and step else step - 1)
        if file is None:
            return None, choice
        return file, f"step {file.step:,}" if file.step else BASELINE

    def _wanted(self) -> Wanted | None:
        run = self.watched.run
        first_step = min(files_of(run), default=0)
        file = file_until(run, max(self.watched.evaluated_step, first_step))
        if file is None:
            return None
        # A score says which rows are wrong, so the loss is the measure only by choice, or for want of one.
        charted = [
            name.removeprefix(evaluations.PREFIX) for name in (self.watched.metric, run.reader.best_key)
        ]
        measures = self._chosen_measure, *(name for name in charted if name != LOSS)
        return Wanted(file, *self._against(file.step), measures, self.search.value)

    def _load(self, wanted: Wanted) -> None:
        try:
            against = self._read(wanted.against) if wanted.against else []
            listing = held_out.list_rows(self._read(wanted.file), against, wanted.measures)
        except (WorkbenchError, OSError) as error:
            # Without the folder, which would wrap in the middle of the file's name.
            message = str(error).removeprefix(f"{wanted.file.path.parent}/")
            loaded = Loaded(wanted, error=inline(message).plain)
        else:
            rows = listing.rows
            if wanted.search:
                rows = [listed for listed in rows if held_out.matches(listed.row, wanted.search)]
            loaded = Loaded(wanted, listing, rows)
        self.call_later(self._take, loaded)

    def _take(self, loaded: Loaded) -> None:
        self.table.loaded = loaded
        self.table.is_loading = False
        self.show()

    def change_key(self) -> object:
        return self._wanted()

    def show(self) -> None:
        """Draw what is loaded, and start to load what is wanted if that is something else."""
        table = self.table
        wanted = self._wanted()
        if table.loaded and (
            wanted is None or wanted.file.path.parent != table.loaded.wanted.file.path.parent
        ):
            table.loaded = None  # another run's rows must not stand under this run's name
        # One is loaded at a time, so that holding down a key skips evaluations and queues none.
        if wanted and not table.is_loading and (table.loaded is None or table.loaded.wanted != wanted):
            table.is_loading = True
            self.run_worker(partial(self._load, wanted), thread=True)
        self.set_class(not (table.loaded and table.loaded.rows), "-empty")
        table.show()  # which posts `Moved`, and so draws the detail

    def on_cursor_table_moved(self) -> None:
        self.detail.show()

    def _show_until(self, step: float) -> None:
        self.watched.evaluated_step = step
        self.show()

    def action_earlier(self) -> None:
        """Go back to the previous evaluation, if there is one."""
        if (wanted := self._wanted()) and (earlier := file_until(self.watched.run, wanted.file.step - 1)):
            self._show_until(earlier.step)

    def action_later(self) -> None:
        """Go on to the next evaluation, and after the last follow the run again."""
        if wanted := self._wanted():
            later = (step for step in files_of(self.watched.run) if step > wanted.file.step)
            self._show_until(next(later, math.inf))

    def action_best(self) -> None:
        """Go to the evaluation of the best step."""
        best = self.watched.reader.best
        if best and best["step"] in files_of(self.watched.run):
            self._show_until(best["step"])
        else:
            self.notify("This run has no best step with rows.")

    def action_compare(self) -> None:
        """Compare with the next of: each other run, nothing, the baseline, and the evaluation before."""
        self._comparison_index = (self._comparison_index + 1) % len(self._comparisons())
        self.show()

    def action_measure(self) -> None:
        """Order the rows by the next measure."""
        if listing := self.table.loaded and self.table.loaded.listing:
            measures = listing.measures
            current = self._chosen_measure if self._chosen_measure in measures else listing.measure
            self._chosen_measure = measures[(measures.index(current) + 1) % len(measures)]
            self.table.select(0)
            self.show()

    def action_blame(self) -> None:
        """Rank the training rows by how much they taught the completion under the cursor."""
        if self.table.row and self.table.loaded:
            ask_to_blame(
                self.app, self.watched.reader, self.table.loaded.wanted.file.step, self.table.row.row
            )

    def action_toggle_marks(self) -> None:
        """Take the marks off the differences, or put them back."""
        self.table.has_marks = not self.table.has_marks
        self.show()

    def action_clear(self) -> None:
        """Close the search if it is open. Otherwise go to the worst row of the newest evaluation."""
        if self.search.display:
            super().action_clear()
        else:
            self.table.select(0)
            self._show_until(math.inf)
