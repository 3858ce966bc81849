"""The screen of one run, or of several overlaid."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen

from workbench.runs.curves import Curves
from workbench.tui import alerts, steering
from workbench.tui.banner import Banner
from workbench.tui.dialogs import Page
from workbench.tui.keybar import KeyBar
from workbench.tui.layers import Layers
from workbench.tui.log import Log
from workbench.tui.overview import AllCurves, OverviewPane
from workbench.tui.pane import Pane
from workbench.tui.parameters import Parameters
from workbench.tui.samples import SamplesPane
from workbench.tui.settings import SettingsPane
from workbench.tui.system import System
from workbench.tui.watched import Watched

WIDTHS, HEIGHTS = [(0, "-narrow"), (130, "-wide")], [(0, "-short"), (34, "-tall")]
VIEWS: dict[str, type[Pane]] = {
    "overview": OverviewPane,
    "curves": AllCurves,
    "parameters": Parameters,
    "layers": Layers,
    "samples": SamplesPane,
    "system": System,
    "log": Log,
    "settings": SettingsPane,
}


class RunScreen(Screen[None]):
    AUTO_FOCUS = ""
    HORIZONTAL_BREAKPOINTS, VERTICAL_BREAKPOINTS = WIDTHS, HEIGHTS
    BINDINGS: ClassVar[list[BindingType]] = [
        *(
            Binding(str(digit), f"view('{view}')", show=False, tooltip=f"View: {view}")
            for digit, view in enumerate(VIEWS, 1)
        ),
        Binding("tab", "next_view(1)", show=False, tooltip="The next view"),
        Binding("shift+tab", "next_view(-1)", show=False),
        Binding("n", "next_run", "next run", tooltip="Bring the next overlaid run to the front"),
        Binding("a", "alerts", "alerts", tooltip="Read the alerts in full"),
        Binding("r", "app.runs", "runs", tooltip="List the runs"),
        *steering.KEYS,
    ]

    def __init__(self, runs: Sequence[Curves], steerer: steering.RequestSender) -> None:
        super().__init__()
        self.watched, self.steerer = Watched(list(runs)), steerer
        self.banner = Banner(self.watched, list(VIEWS), steerer)
        self.panes: dict[str, Pane] = {self.banner.view: OverviewPane(self.watched)}
        """Each is made when it is first opened."""
        self._stamp: object = None

    @property
    def pane(self) -> Pane:
        return self.panes[self.banner.view]

    def compose(self) -> ComposeResult:
        yield from (self.banner, self.pane, KeyBar(self.watched))

    def on_mount(self) -> None:
        # Textual sets these only after a first layout, for which every chart would be drawn in vain.
        for size, breakpoints in zip(self.app.size, (WIDTHS, HEIGHTS), strict=True):
            self.add_class(max(each for each in breakpoints if each[0] <= size)[1])
        self.pane.take_focus()

    def on_screen_resume(self) -> None:
        self.show()

    def _stamped(self) -> object:
        runs = [(run.version, run.reader.outcome) for run in self.watched.runs]
        return runs, self.banner.stamp(), self.pane.stamp()

    def show(self) -> None:
        self._stamp = self._stamped()
        self.banner.show()
        self.pane.show()
        self.query_one(KeyBar).show()

    def poll(self) -> None:
        for run in self.watched.runs:
            run.poll()  # also once it has ended, since it may be resumed
        if self.pane.is_mounted and self._stamp != self._stamped():
            self.show()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "next_run" or len(self.watched.runs) > 1

    async def action_view(self, view: str) -> None:
        with self.app.batch_update():
            if view not in self.panes:
                self.panes[view] = VIEWS[view](self.watched)
                await self.mount(self.panes[view], after=self.banner)
            self.pane.display, self.banner.view = False, view
            self.pane.display = True
            self.pane.take_focus()
            self.show()

    async def action_next_view(self, direction: int) -> None:
        views = list(VIEWS)
        await self.action_view(views[(views.index(self.banner.view) + direction) % len(views)])

    def action_next_run(self) -> None:
        watched = self.watched
        watched.index = (watched.index + 1) % len(watched.runs)
        if watched.cursor is not None:
            steps = watched.run.steps
            watched.cursor = int(steps[watched.run.index_of(watched.cursor)]) if len(steps) else None
        self.show()

    def action_alerts(self) -> None:
        self.app.push_screen(Page("alerts", partial(alerts.page, self.watched.run)))

    def action_steer(self, action: str) -> None:
        self.steerer.ask(self.watched.run, action)
        self.banner.show()
