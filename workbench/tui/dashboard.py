"""The training dashboard's application: its screens, its polling, and the keys that work everywhere.

It reads runs' folders and writes nothing there but requests, so closing it never harms a run.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from textual.app import App, SystemCommand
from textual.binding import Binding, BindingType
from textual.screen import Screen

from workbench.errors import WorkbenchError
from workbench.files import write_text
from workbench.runs.curves import Curves
from workbench.runs.layout import Run
from workbench.runs.reader import RunReader
from workbench.tui import steering, themes
from workbench.tui.canvas import DrawnWidget
from workbench.tui.dialogs import ChoiceDialog, TextScreen
from workbench.tui.help import help_page, help_sections
from workbench.tui.keybar import key_label
from workbench.tui.launching import Launcher
from workbench.tui.run_list import RunListScreen
from workbench.tui.run_screen import RunScreen
from workbench.views.text import printable

POLL_SECONDS = 0.5
LINGER_SECONDS = 2.0
"""How long a run's end stays on screen before the dashboard closes with it."""


def _free_picture_path(name: str) -> Path:
    number = 1
    while Path(f"wb-{name}-{number}.svg").exists():
        number += 1
    return Path(f"wb-{name}-{number}.svg")


class Dashboard(App[None]):
    """The application behind `wb watch` and `wb train`."""

    CSS_PATH = "dashboard.tcss"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("t", "toggle_dark", "theme", tooltip="Switch between dark and light"),
        Binding("p", "picture", "picture", tooltip="Save this view as an SVG picture"),
        Binding(
            "ctrl+p",
            "command_palette",
            "commands",
            key_display="^p",
            priority=True,
            tooltip="Find any command by name",
        ),
        Binding("question_mark", "help", "help", key_display="?", tooltip="List the keys"),
        Binding("q", "quit", "quit", tooltip="Quit; a live run can go on"),
        Binding("ctrl+c", "interrupt", show=False, priority=True),
    ]

    main_screen: RunScreen | RunListScreen
    """The screen that is open, beneath any dialog."""

    def __init__(
        self,
        readers: Sequence[RunReader],
        exit_when_done: bool = False,
        interrupt: Callable[[], None] | None = None,
        folder: Path | None = None,
        sweep: str | None = None,
    ) -> None:
        """Open on these runs, or with none on the list of the runs in `folder`.

        `exit_when_done` and `interrupt` are for a command that has started the first run itself: the
        dashboard then closes when that run ends, and Ctrl-C calls `interrupt` to stop it. `sweep` names the
        sweep whose trials the runs are, so that its later trials join them.
        """
        super().__init__()
        self.runs = [Curves(reader) for reader in readers]
        self.requests = steering.RequestSender(self)
        self.launcher = Launcher(self, folder or readers[0].run.path.parent, self._run_has_started)
        self.animation_level = "none"
        self._interrupt = interrupt
        self._sweep = sweep
        self._first_run = self.runs[0] if self.runs else None
        self._exit_after = self._first_run if exit_when_done else None
        self._last_poll_error: object = None
        themes.install(self)

    def on_mount(self) -> None:
        self.run_list = RunListScreen(self.launcher, self.runs, self.open_runs)
        self.install_screen(self.run_list, "runs")  # an installed screen keeps its state while it is closed
        self.main_screen = RunScreen(self.runs, self.requests, self._sweep) if self.runs else self.run_list
        self.push_screen(self.main_screen)
        self._poll_timer = self.set_interval(POLL_SECONDS, self._poll)
        self.theme_changed_signal.subscribe(self, self._recolour)

    def _recolour(self, _theme: object) -> None:
        for screen in self.screen_stack:
            for widget in screen.query(DrawnWidget):
                widget.call_after_refresh(widget.show)

    def _switch_to(self, screen: RunScreen | RunListScreen) -> None:
        self.main_screen = screen
        self.switch_screen(screen)

    def open_runs(self, runs: Sequence[Curves], sweep: str | None = None) -> None:
        """Show one run, or several overlaid, which may be the trials of `sweep`."""
        self._switch_to(RunScreen(runs, self.requests, sweep))

    def action_runs(self) -> None:
        """Show the list of runs."""
        self._switch_to(self.run_list)

    @property
    def _front_run(self) -> Curves | None:
        return self.main_screen.watched.run if isinstance(self.main_screen, RunScreen) else None

    def _run_has_started(self, run: Run) -> None:
        self.notify(printable(f"{run.name} has started."), markup=False)
        if self.screen is self.run_list:  # otherwise the user has moved on to something else
            self.open_runs([self.run_list.runs.setdefault(run.path, Curves(RunReader(run)))])

    def _poll(self) -> None:
        if not (self.is_running and self.main_screen.is_mounted):  # the timer can fire during a teardown
            return
        try:
            # These runs are waited for, whether or not they are on screen.
            awaited = self.requests.awaited_runs
            if self._first_run:
                awaited.add(self._first_run)
            for run in awaited:
                run.poll()
            self.requests.report_served()
            self.main_screen.poll()
        except (WorkbenchError, OSError) as error:  # a network file system may be away for a while
            self._report_poll_error(error)
        if self._exit_after and not self._exit_after.reader.is_live:
            self._poll_timer.stop()
            self.set_timer(LINGER_SECONDS, self.exit)

    def _report_poll_error(self, error: WorkbenchError | OSError) -> None:
        """Show an error once, though every poll may raise it again."""
        identity = error.findings if isinstance(error, WorkbenchError) else (error.errno, error.filename)
        if identity != self._last_poll_error:
            self._last_poll_error = identity
            self.notify(printable(str(error)), severity="error", markup=False)

    def get_system_commands(self, screen: Screen[Any]) -> Iterator[SystemCommand]:
        """Fill the command palette with the screen's keys, each under its tooltip."""
        by_action = {active.binding.action: active for active in screen.active_bindings.values()}
        for action, active in by_action.items():
            if active.binding.tooltip and action != "command_palette":
                run = partial(self.run_action, action, active.node)
                yield SystemCommand(active.binding.tooltip, f"key: {key_label(active.binding)}", run)

    def action_toggle_dark(self) -> None:
        """Switch between the dark and the light theme."""
        self.theme = themes.LIGHT if self.current_theme.dark else themes.DARK

    def action_help(self) -> None:
        """Show the page of keys."""
        sections = help_sections(type(self.main_screen.pane), self.BINDINGS)
        self.push_screen(TextScreen("keys", partial(help_page, sections)))

    def action_picture(self) -> None:
        """Save the screen as an SVG file in the current folder."""
        name = "runs"
        if isinstance(self.main_screen, RunScreen):
            name = f"{self.main_screen.watched.reader.run.name}-{self.main_screen.banner.view}"
        path = _free_picture_path(name)
        try:
            write_text(path, self.export_screenshot(title=printable(name), simplify=True))
        except OSError as error:
            message = f"Could not save {path}: {error.strerror}."
            self.notify(printable(message), severity="error", markup=False)
        else:
            self.notify(printable(f"Saved {path.resolve()}"), markup=False)

    async def action_interrupt(self) -> None:
        """Stop the run that this command started, if it is in front. Otherwise Ctrl-C is the same as quit."""
        run = self._front_run
        if self._interrupt and run and run is self._first_run and run.reader.is_live:
            self._interrupt()
            self.notify("Saving after this step. Ctrl-C again ends it at once.")
        else:
            await self.action_quit()

    async def action_quit(self) -> None:
        """Quit. If the run in front is live and can be stopped, first ask whether to stop it."""
        run = self._front_run
        if not run or not run.reader.is_live or "stop" in run.reader.job.refusals:
            self.exit()
            return

        def act_on(key: str | None) -> None:
            if key == "l":
                self.exit()
            elif key == "s" and self.requests.stop(run):
                self._exit_after = run

        if not isinstance(self.screen, ChoiceDialog):  # Ctrl-C also works while the question is open
            choices = {"l": "Leave it running", "s": steering.stop_label(run.reader)}
            self.push_screen(ChoiceDialog(steering.stop_question(run.reader), choices), act_on)
