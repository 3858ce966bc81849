"""The three lines at the top of a run's screen: what the run is, how far it has come, and the tabs."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from workbench.runs.reader import RunReader
from workbench.tui.canvas import Canvas, Line, clickable, left_and_right
from workbench.tui.keybar import hint
from workbench.tui.steering import STEERING_KEYS, RequestSender, can_steer, is_stopping
from workbench.tui.watched import WatchedRuns
from workbench.views import runs, trials
from workbench.views.bars import bar
from workbench.views.palette import Palette
from workbench.views.text import duration, inline

_STATUS_GLYPHS = {
    "running": "●",
    "starting": "○",
    "finished": "✓",
    "stopped": "■",
    "stopping": "■",
    "stalled": "!",
}
_SUPERSCRIPTS = "¹²³⁴⁵⁶⁷⁸⁹"
_MIN_WIDTH_FOR_WIDE_TABS = 110


def status_text(reader: RunReader, palette: Palette) -> Text:
    """Write a run's status with its glyph and colour. A live run that was asked to stop is `stopping`."""
    status = "stopping" if reader.is_live and is_stopping(reader) else reader.status
    return inline(f"{_STATUS_GLYPHS.get(status, '✗')} {status}", palette.of_status(status))


class Banner(Canvas):
    """The bar at the top of a run's screen."""

    IS_BAR = True

    def __init__(self, watched: WatchedRuns, views: Sequence[str], requests: RequestSender) -> None:
        super().__init__(watched)
        self.views = views
        self.view = views[0]
        """The name of the view that is open."""
        self.requests = requests

    def change_key(self) -> object:
        return status_text(self.watched.reader, self.palette).plain, self.requests.pending(self.watched.run)

    def draw(self, width: int, height: int) -> Iterator[Line]:
        yield self._identity_line(width)
        yield self._progress_line(width)
        yield self._tabs_line(width)

    def _identity_line(self, width: int) -> Text:
        watched = self.watched
        reader = watched.reader
        colour = self.palette.series(watched.front_index) if watched.is_overlay else ""
        name = inline(reader.run.name, f"bold {colour}")
        name.truncate(max(width // 2 - 12, 8), overflow="ellipsis")
        title = Text.assemble(name, "  ", status_text(reader, self.palette))
        if values := trials.assignments(watched.run):
            title.append("  ").append_text(inline(values, colour))

        model = runs.model_of(reader).rstrip("/").rpartition("/")[2]  # without its owner or folders
        about = inline(
            f"{model} · {reader.objective} · {runs.plan_summary(reader.job.plan)}", self.palette.muted
        )
        about.truncate(max(width - title.cell_len - 2, 1), overflow="ellipsis")
        return left_and_right(title, about, width)

    def _steps_and_time(self) -> Text:
        run = self.watched.run
        reader = run.reader
        text = Text(f"step {reader.step:,}")
        if reader.job.steps:
            text.append(f"/{reader.job.steps:,}")
        if reader.seconds_left is not None:
            text.append(f" · {duration(reader.seconds_left)} left")
        elif reader.status == "starting":
            text.append(" · loading")
        elif not reader.is_live and "time" in run.names:
            text.append(f" in {duration(run.axis('time')[-1])}")
        if reader.skipped:
            text.append(f" · {reader.skipped:,} skipped", self.palette.bad)
        return text

    def _steering_hints(self) -> Text:
        """Return the requests that the run has yet to serve, or else the keys that send one."""
        if pending := self.requests.pending(self.watched.run):
            return Text(f"asked to {', '.join(pending)}…", self.palette.purple)
        usable = [key for key in STEERING_KEYS if can_steer(self.watched.reader, key)]
        return Text("  ").join(hint(key, self.palette) for key in usable)

    def _progress_line(self, width: int) -> Text:
        reader = self.watched.reader
        text = self._steps_and_time()
        if hints := self._steering_hints():
            text = Text.assemble(text, "   ", hints)
        bar_width = width - text.cell_len - 2
        if bar_width <= 0:
            return text
        # Another trainer's run may not know how many steps it will take.
        share = reader.step / reader.job.steps if reader.job.steps else float(reader.status == "finished")
        colour = self.palette.of_status(reader.status)
        return Text.assemble(bar(share, bar_width, colour, self.palette), "  ", text)

    def _tabs_line(self, width: int) -> Text:
        palette = self.palette
        tabs = []
        spare = width - sum(len(view) + 1 for view in self.views)
        gap = min(spare // (len(self.views) - 1), 4 if width >= _MIN_WIDTH_FOR_WIDE_TABS else 2)
        for digit, view in zip(_SUPERSCRIPTS, self.views, strict=False):
            tab = Text.assemble((digit, palette.orange))
            if view == self.view:
                tab.append(view, f"bold underline {palette.blue}")
            elif gap > 0:
                tab.append(view, palette.muted)
            tabs.append(clickable(tab, f"screen.view({view!r})"))
        return Text(" " * (gap if gap > 0 else 2)).join(tabs)
