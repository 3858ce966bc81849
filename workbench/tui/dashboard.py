"""The training dashboard. It reads a run's folder, and writes nothing there but a request to stop."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, Horizontal
from textual.screen import Screen
from textual.widgets import Footer

from workbench.runs.lines import last_lines
from workbench.runs.reader import RunReader
from workbench.tui import log, palette
from workbench.tui.banner import Banner
from workbench.tui.curve import Curve, Series
from workbench.tui.parameters import Parameters
from workbench.tui.quit import QuitDialog

POLL_SECONDS = 0.5
LINGER_SECONDS = 2.0
VIEWS = ("overview", "curves", "parameters", "log")


def _series(reader: RunReader, name: str, label: str, colour: str, marked: bool = False) -> Series:
    entries = [entry for entry in reader.metrics if name in entry]
    return Series(
        label, colour, [entry["step"] for entry in entries], [entry[name] for entry in entries], marked
    )


class RunScreen(Screen[None]):
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (130, "-wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-short"), (34, "-tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        (str(number), f"view('{view}')", view) for number, view in enumerate(VIEWS, 1)
    ]

    def __init__(self, reader: RunReader) -> None:
        super().__init__(classes=VIEWS[0])
        self.reader = reader
        self._sizes: dict[Path, int] = {}

    def compose(self) -> ComposeResult:
        yield Banner()
        with Horizontal(id="charts"):
            yield Curve(id="loss")
            with Container(id="minor"):
                yield from (Curve(id=name) for name in ("lr", "grad_norm", "speed", "loss_scale"))
        with Container(id="details"):
            yield Parameters(id="parameters")
            yield log.LogTail(id="log")
        yield Footer(show_command_palette=False)

    def on_mount(self) -> None:
        self.show(new_records=True)

    def action_view(self, view: str) -> None:
        self.remove_class(*VIEWS).add_class(view)
        self.query_one("#log" if view == "log" else "#parameters").focus()

    def _grew(self, path: Path) -> bool:
        before = self._sizes.get(path, 0)
        with suppress(OSError):
            self._sizes[path] = path.stat().st_size
        return self._sizes.get(path, 0) != before

    def show(self, new_records: bool) -> None:
        attempt = self.reader.attempt
        self.query_one(Banner).show(self.reader)
        if new_records:
            self._show_curves()
        if self._grew(attempt.parameters):
            self.query_one(Parameters).show(*self.reader.parameters())
        if self._grew(attempt.log(0)):
            self.query_one(log.LogTail).show(last_lines(attempt.log(0), log.LINES))

    def _show_curves(self) -> None:
        reader = self.reader
        steps = [entry["step"] for entry in reader.metrics]
        speeds = [entry["tokens"] / entry["seconds"] for entry in reader.metrics]
        scale = _series(reader, "loss_scale", "loss scale", palette.SCALE)
        curves = {
            "loss": [
                _series(reader, "loss", "training loss", palette.TRAIN),
                _series(reader, "eval_loss", "evaluation loss", palette.EVAL, marked=True),
            ],
            "lr": [_series(reader, "lr", "learning rate", palette.RATE)],
            "grad_norm": [_series(reader, "grad_norm", "grad norm", palette.GRADIENT)],
            "speed": [Series("tokens/s", palette.SPEED, steps, speeds)],
            "loss_scale": [scale],
        }
        self.query_one("#loss_scale").display = bool(scale.values)
        self.query_one("#speed").styles.column_span = 1 if scale.values else 2
        for name, series in curves.items():
            self.query_one(f"#{name}", Curve).show(*series)


class Dashboard(App[None]):
    CSS_PATH = "dashboard.tcss"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        ("n", "next_run", "next run"),
        ("q", "quit", "quit"),
        Binding("ctrl+c", "interrupt", show=False, priority=True),
    ]

    def __init__(
        self,
        readers: Sequence[RunReader],
        exit_when_done: bool = False,
        interrupt: Callable[[], None] | None = None,
    ) -> None:
        super().__init__()
        self.readers = readers
        self.exit_when_done = exit_when_done
        self.interrupt = interrupt
        self.run_screen = RunScreen(readers[0])

    def on_mount(self) -> None:
        self.push_screen(self.run_screen)
        self._timer = self.set_interval(POLL_SECONDS, self._poll)

    def _poll(self) -> None:
        if not self.is_running:  # the timer can fire while the widgets are being taken down
            return
        reader = self.run_screen.reader
        before = reader.outcome
        changed = reader.poll()  # also once it has ended, since it may be resumed
        if self.run_screen.is_mounted and (changed or reader.is_live or reader.outcome != before):
            self.run_screen.show(changed)
        if self.exit_when_done and not reader.is_live:
            self._timer.stop()
            self.set_timer(LINGER_SECONDS, self.exit)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "next_run" or len(self.readers) > 1

    def action_next_run(self) -> None:
        following = self.readers.index(self.run_screen.reader) + 1
        self.run_screen = RunScreen(self.readers[following % len(self.readers)])
        self.switch_screen(self.run_screen)

    async def action_interrupt(self) -> None:
        """Ctrl-C stops the run of the command that started it. A watcher is asked first."""
        if self.interrupt and self.run_screen.reader.is_live:
            self.interrupt()
            self.notify("Saving after this step. Ctrl-C again ends it at once.")
        else:
            await self.action_quit()

    async def action_quit(self) -> None:
        reader = self.run_screen.reader
        stopping = reader.attempt.request("stop").exists()

        def answered(answer: str | None) -> None:
            if answer == "leave":
                self.exit()
            elif answer == "stop":
                with suppress(FileNotFoundError):
                    reader.attempt.request("kill" if stopping else "stop").touch()
                self.exit_when_done = True

        if not reader.is_live:
            self.exit()
        elif not isinstance(self.screen, QuitDialog):
            self.push_screen(QuitDialog(reader.run.name, stopping), answered)
