"""The training dashboard. It reads runs' folders, and writes nothing there but requests."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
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
from workbench.tui.canvas import Drawn
from workbench.tui.dialogs import Choice, Page
from workbench.tui.help import help_page, sections
from workbench.tui.keybar import key_of
from workbench.tui.launching import Launcher
from workbench.tui.run_list import RunList
from workbench.tui.run_screen import RunScreen
from workbench.views.text import printable

POLL_SECONDS = 0.5
LINGER_SECONDS = 2.0


class Dashboard(App[None]):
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

    def __init__(
        self,
        readers: Sequence[RunReader],
        exit_when_done: bool = False,
        interrupt: Callable[[], None] | None = None,
        folder: Path | None = None,
    ) -> None:
        """With no readers it opens on the list of the runs in `folder`."""
        super().__init__()
        self.runs, self.interrupt = [Curves(reader) for reader in readers], interrupt
        self.own = self.runs[0] if self.runs else None
        self.exit_after = self.own if exit_when_done else None
        self.steerer = steering.RequestSender(self)
        self.launcher = Launcher(self, folder or readers[0].run.path.parent, self._started)
        self._trouble, self.animation_level = "", "none"
        themes.install(self)

    def on_mount(self) -> None:
        self.run_list = RunList(self.launcher, self.runs, self.open_runs)
        self.install_screen(self.run_list, "runs")
        self.base: RunScreen | RunList = RunScreen(self.runs, self.steerer) if self.runs else self.run_list
        self.push_screen(self.base)
        self._timer = self.set_interval(POLL_SECONDS, self._poll)
        self.theme_changed_signal.subscribe(self, self._recolour)

    def _recolour(self, _: object) -> None:
        for screen in self.screen_stack:
            for widget in screen.query(Drawn):
                widget.call_after_refresh(widget.show)

    def _switch(self, screen: RunScreen | RunList) -> None:
        self.base = screen
        self.switch_screen(screen)

    def open_runs(self, runs: Sequence[Curves]) -> None:
        self._switch(RunScreen(runs, self.steerer))

    def action_runs(self) -> None:
        self._switch(self.run_list)

    def _started(self, run: Run) -> None:
        self.notify(printable(f"{run.name} has started."), markup=False)
        if self.screen is self.run_list:
            self.open_runs([self.run_list.runs.setdefault(run.path, Curves(RunReader(run)))])

    def _poll(self) -> None:
        if not (self.is_running and self.base.is_mounted):  # the timer can fire while widgets are taken down
            return
        try:
            for run in {*self.steerer.runs, *filter(None, [self.own])}:
                run.poll()
            self.steerer.confirm()
            self.base.poll()
        except (WorkbenchError, OSError) as error:  # a network file system may be away for a while
            if self._trouble != str(error):
                self._trouble = str(error)
                self.notify(printable(self._trouble), severity="error", markup=False)
        if self.exit_after and not self.exit_after.reader.is_live:
            self._timer.stop()
            self.set_timer(LINGER_SECONDS, self.exit)

    def get_system_commands(self, screen: Screen[Any]) -> Iterator[SystemCommand]:
        by_action = {each.binding.action: each for each in screen.active_bindings.values()}
        for action, (node, binding, *_) in by_action.items():
            if binding.tooltip and action != "command_palette":
                yield SystemCommand(
                    binding.tooltip, f"key: {key_of(binding)}", partial(self.run_action, action, node)
                )

    def action_toggle_dark(self) -> None:
        self.theme = themes.LIGHT if self.current_theme.dark else themes.DARK

    def action_help(self) -> None:
        self.push_screen(Page("keys", partial(help_page, sections(type(self.base.pane), self.BINDINGS))))

    def action_picture(self) -> None:
        name = "runs"
        if isinstance(self.base, RunScreen):
            name = f"{self.base.watched.reader.run.name}-{self.base.banner.view}"
        path = next(path for number in count(1) if not (path := Path(f"wb-{name}-{number}.svg")).exists())
        try:
            write_text(path, self.export_screenshot(title=printable(name), simplify=True))
        except OSError as error:
            self.notify(
                printable(f"Could not save {path}: {error.strerror}."), severity="error", markup=False
            )
        else:
            self.notify(printable(f"Saved {path.resolve()}"), markup=False)

    async def action_interrupt(self) -> None:
        """Ctrl-C stops the run that this command started, while it is shown. A watcher is asked first."""
        is_shown = isinstance(self.base, RunScreen) and self.base.watched.run is self.own
        if self.interrupt and is_shown and self.own and self.own.reader.is_live:
            self.interrupt()
            self.notify("Saving after this step. Ctrl-C again ends it at once.")
        else:
            await self.action_quit()

    async def action_quit(self) -> None:
        run = self.base.watched.run if isinstance(self.base, RunScreen) else None

        def answered(answer: str | None) -> None:
            if answer == "l":
                self.exit()
            elif answer and run and self.steerer.stop(run):
                self.exit_after = run

        if not (run and run.reader.is_live and "stop" not in run.reader.job.refusals):
            self.exit()
        elif not isinstance(self.screen, Choice):
            answers = {"l": "Leave it running", "s": steering.stop_answer(run.reader)}
            self.push_screen(Choice(steering.state(run.reader), answers), answered)
