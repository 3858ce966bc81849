"""The screen of one run, or of several overlaid: the banner, one of the views, and the keys."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen

from workbench.runs.curves import Curves
from workbench.runs.reader import RunReader
from workbench.runs.sweeps import sweep_runs
from workbench.tui.banner import Banner
from workbench.tui.dialogs import TextScreen
from workbench.tui.evals import EvalsPane
from workbench.tui.keybar import KeyBar
from workbench.tui.layers import LayersPane
from workbench.tui.log import LogPane
from workbench.tui.overview import CurvesPane, OverviewPane, alerts_page
from workbench.tui.pane import Pane
from workbench.tui.parameters import ParametersPane
from workbench.tui.samples import SamplesPane
from workbench.tui.settings import SettingsPane
from workbench.tui.steering import STEERING_KEYS, RequestSender
from workbench.tui.system import SystemPane
from workbench.tui.watched import WatchedRuns
from workbench.views import trials

POLLS_PER_RESCAN = 6
"""At every so many polls, the folder of runs is searched for new ones."""

# The CSS class that the screen has from each size up.
WIDTH_BREAKPOINTS = [(0, "-narrow"), (130, "-wide")]
HEIGHT_BREAKPOINTS = [(0, "-short"), (34, "-tall")]

VIEWS: dict[str, type[Pane]] = {
    "overview": OverviewPane,
    "curves": CurvesPane,
    "parameters": ParametersPane,
    "layers": LayersPane,
    "samples": SamplesPane,
    "system": SystemPane,
    "log": LogPane,
    "settings": SettingsPane,
    "evals": EvalsPane,
}
"""The views by name, in the order of their tabs and number keys."""

NAVIGATION_KEYS = [
    Binding("tab", "next_view(1)", show=False, tooltip="The next view"),
    Binding("shift+tab", "next_view(-1)", show=False),
    Binding("n", "next_run", "next run", tooltip="Bring the next overlaid run to the front"),
    Binding("a", "alerts", "alerts", tooltip="Read the alerts in full"),
    Binding("r", "app.runs", "runs", tooltip="List the runs"),
]


def _class_at(size: int, breakpoints: list[tuple[int, str]]) -> str:
    reached = [name for min_size, name in breakpoints if min_size <= size]
    return reached[-1]


def _leading_trial(runs: Sequence[Curves]) -> int:
    """Return the index of the trial that has come furthest and is not dropped: in the end, the winner."""
    progress = [(not trials.is_dropped(run), run.reader.step) for run in runs]
    return progress.index(max(progress))


class RunScreen(Screen[None]):
    """Shows runs in one of the `VIEWS`, and draws it again whenever a poll finds a change."""

    AUTO_FOCUS = ""
    HORIZONTAL_BREAKPOINTS = WIDTH_BREAKPOINTS
    VERTICAL_BREAKPOINTS = HEIGHT_BREAKPOINTS
    BINDINGS: ClassVar[list[BindingType]] = [
        *(
            Binding(str(digit), f"view('{view}')", show=False, tooltip=f"View: {view}")
            for digit, view in enumerate(VIEWS, 1)
        ),
        *NAVIGATION_KEYS,
        *STEERING_KEYS,
    ]

    def __init__(self, runs: Sequence[Curves], requests: RequestSender, sweep: str | None = None) -> None:
        """With `sweep`, the runs are its trials, and the main chart is the one by which it judges them."""
        super().__init__()
        self.watched = WatchedRuns(list(runs), sweep=sweep)
        if sweep:
            self.watched.front_index = _leading_trial(runs)
            self.watched.chosen_metric = self.watched.run.reader.best_key
        self._poll_count = 0
        self._user_chose_front = False
        self.requests = requests
        self.banner = Banner(self.watched, list(VIEWS), requests)
        self.panes: dict[str, Pane] = {self.banner.view: OverviewPane(self.watched)}
        """The views that have been opened. Each is made on first use, and then only hidden."""
        self._shown_state: object = None

    @property
    def pane(self) -> Pane:
        """The view that is open."""
        return self.panes[self.banner.view]

    def compose(self) -> ComposeResult:
        yield self.banner
        yield self.pane
        yield KeyBar(self.watched)

    def on_mount(self) -> None:
        # Textual sets these only after a first layout, for which every chart would be drawn in vain.
        self.add_class(_class_at(self.app.size.width, WIDTH_BREAKPOINTS))
        self.add_class(_class_at(self.app.size.height, HEIGHT_BREAKPOINTS))
        self.pane.take_focus()

    def on_screen_resume(self) -> None:
        self.show()

    def _current_state(self) -> object:
        runs = [(run.version, run.reader.outcome) for run in self.watched.runs]
        return runs, self.banner.change_key(), self.pane.change_key()

    def show(self) -> None:
        """Draw the screen again."""
        self._shown_state = self._current_state()
        self.banner.show()
        self.pane.show()
        self.query_one(KeyBar).show()

    def poll(self) -> None:
        """Read what the runs have added, and draw the screen again if it is affected."""
        for run in self.watched.runs:
            run.poll()  # also once it has ended, since it may be resumed
        if self.pane.is_mounted and self._shown_state != self._current_state():
            self.show()
        self._poll_count += 1
        if self.watched.sweep and self._poll_count % POLLS_PER_RESCAN == 0:
            self._add_new_trials(self.watched.sweep)
            self._leave_dropped_trial()

    def _leave_dropped_trial(self) -> None:
        """Bring the leading trial to the front, unless the user is looking into the one that is there."""
        watched = self.watched
        is_in_use = self._user_chose_front or watched.cursor is not None or not self.is_current
        if is_in_use or self.banner.view not in ("overview", "curves") or not trials.is_dropped(watched.run):
            return
        watched.front_index = _leading_trial(watched.runs)
        self.show()

    def _add_new_trials(self, sweep: str) -> None:
        known = {run.reader.run.name for run in self.watched.runs}
        for run in sweep_runs(self.watched.reader.run.path.parent, sweep):
            if run.name not in known:
                self.watched.runs.append(Curves(RunReader(run)))
                self.refresh_bindings()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "next_run" or self.watched.is_overlay

    async def action_view(self, view: str) -> None:
        """Open the view of this name."""
        with self.app.batch_update():
            if view not in self.panes:
                self.panes[view] = VIEWS[view](self.watched)
                await self.mount(self.panes[view], after=self.banner)
            self.pane.display = False
            self.banner.view = view
            self.pane.display = True
            self.pane.take_focus()
            self.show()

    async def action_next_view(self, direction: int) -> None:
        """Open the next or the previous view."""
        views = list(VIEWS)
        await self.action_view(views[(views.index(self.banner.view) + direction) % len(views)])

    def action_next_run(self) -> None:
        """Bring the next overlaid run to the front, and move the cursor to a step that it has."""
        watched = self.watched
        self._user_chose_front = True
        watched.front_index = (watched.front_index + 1) % len(watched.runs)
        if watched.cursor is not None:
            steps = watched.run.steps
            watched.cursor = int(steps[watched.run.index_of(watched.cursor)]) if len(steps) else None
        self.show()

    def action_alerts(self) -> None:
        """Show the front run's alerts in full."""
        self.app.push_screen(TextScreen("alerts", partial(alerts_page, self.watched.run)))

    def action_steer(self, action: str) -> None:
        """Ask the front run to save, evaluate, change its learning rate or stop."""
        self.requests.ask(self.watched.run, action)
        self.banner.show()
