"""The top of the dashboard: which run, when it will end, how to steer it, and the views."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from workbench.runs.reader import RunReader
from workbench.tui.canvas import Canvas, Line, clickable, spread
from workbench.tui.keybar import hint
from workbench.tui.steering import KEYS, RequestSender, can_steer, is_stopping
from workbench.tui.watched import Watched
from workbench.views import runs
from workbench.views.bars import bar
from workbench.views.palette import Palette
from workbench.views.text import duration, inline

_GLYPHS = {"running": "●", "starting": "○", "finished": "✓", "stopped": "■", "stopping": "■", "stalled": "!"}
_SUPERSCRIPTS = "¹²³⁴⁵⁶⁷⁸⁹"


def status(reader: RunReader, palette: Palette) -> Text:
    name = "stopping" if reader.is_live and is_stopping(reader) else reader.status
    return inline(f"{_GLYPHS.get(name, '✗')} {name}", palette.of_status(name))


class Banner(Canvas):
    IS_BAR = True

    def __init__(self, watched: Watched, views: Sequence[str], steering: RequestSender) -> None:
        super().__init__(watched)
        self.views, self.view, self.steering = views, views[0], steering

    def stamp(self) -> object:
        return status(self.watched.reader, self.palette).plain, self.steering.awaited(self.watched.run)

    def draw(self, width: int, height: int) -> Iterator[Line]:
        watched, reader, palette = self.watched, self.watched.reader, self.palette
        colour = palette.series(watched.index) if len(watched.runs) > 1 else ""
        name = inline(reader.run.name, f"bold {colour}")
        name.truncate(max(width // 2 - 12, 8), overflow="ellipsis")
        title = Text.assemble(name, "  ", status(reader, palette))
        facts = [runs.model_of(reader).rstrip("/").rpartition("/")[2], reader.job.settings["objective"]]
        about = inline(" · ".join([*facts, runs.setup(reader.job.plan)]), palette.muted)
        about.truncate(max(width - title.cell_len - 2, 1), overflow="ellipsis")
        yield spread(title, about, width)
        yield self._progress(width)
        yield self._tabs(width)

    def _progress(self, width: int) -> Text:
        run, reader, palette = self.watched.run, self.watched.reader, self.palette
        text = Text(f"step {reader.step:,}" + (f"/{reader.job.steps:,}" if reader.job.steps else ""))
        if reader.seconds_left is not None:
            text.append(f" · {duration(reader.seconds_left)} left")
        elif reader.status == "starting":
            text.append(" · loading")
        elif not reader.is_live and "time" in run.names:
            text.append(f" in {duration(run.axis('time')[-1])}")
        if reader.skipped:
            text.append(f" · {reader.skipped:,} skipped", palette.bad)
        if awaited := self.steering.awaited(run):
            keys = Text(f"asked to {', '.join(awaited)}…", palette.purple)
        else:
            keys = Text("  ").join(hint(key, palette) for key in KEYS if can_steer(reader, key))
        room = width - text.cell_len - 2 - (keys.cell_len + 3 if keys else 0)
        share = reader.step / reader.job.steps if reader.job.steps else float(reader.status == "finished")
        progress = bar(share, room, palette.of_status(reader.status), palette)
        return Text.assemble(progress, "  " if room > 0 else "", text, "   " if keys else "", keys)

    def _tabs(self, width: int) -> Text:
        tabs, palette = [], self.palette
        for digit, view in zip(_SUPERSCRIPTS, self.views, strict=False):
            look = f"bold underline {palette.blue}" if view == self.view else palette.muted
            name = view if width >= 76 or view == self.view else ""
            tabs.append(
                clickable(Text.assemble((digit, palette.orange), (name, look)), f"screen.view({view!r})")
            )
        return Text(" " * (2 if width < 110 else 4)).join(tabs)
