"""Overlaid runs, a line each: where each stands, and the settings in which they differ."""

from collections.abc import Sequence

from rich.text import Text

from workbench.runs.curves import Curves
from workbench.tui.banner import status
from workbench.tui.table import Table, TableColumn
from workbench.views import metrics
from workbench.views.settings import differing
from workbench.views.text import inline


class RunComparison(Table, can_focus=False):
    def on_mount(self) -> None:
        self.styles.height = len(self.watched.runs) + 1
        self.settings = differing([run.reader.job for run in self.watched.runs])

    def draw(self, width: int, height: int) -> Sequence[Curves]:
        return self.watched.runs

    def columns(self) -> Sequence[TableColumn]:
        watched = self.watched
        longest = max(len(run.reader.run.name) for run in watched.runs) + 2
        names = [watched.metric, f"eval_{watched.metric}"]
        return [
            TableColumn("name", "  run", min(longest, 16), widest=longest),
            TableColumn("status", "status", 10, need=2),
            TableColumn(
                "step", "step" if watched.cursor is None else "at step", self.widest("step", 7), True
            ),
            *(
                TableColumn(
                    name, metrics.label(name), self.widest(name, max(len(metrics.label(name)), 7)), True
                )
                for name in names
                if any(name in run.names for run in watched.runs)
            ),
            *(
                TableColumn(f"={key}", key, min(max(map(len, [key, *values])), 30), need=3 if index else 1)
                for index, (key, values) in enumerate(self.settings.items())
            ),
        ]

    def cell(self, row: Curves, key: str, width: int) -> Text:
        watched = self.watched
        index = watched.runs.index(row)
        colour = self.palette.series(index)
        if key == "name":
            is_shown = row is watched.run
            return inline(
                f"{'▸' if is_shown else '━'} {row.reader.run.name}", f"{'bold ' * is_shown}{colour}"
            )
        if key == "status":
            return status(row.reader, self.palette)
        if key.startswith("="):
            return inline(self.settings[key[1:]][index])
        value = watched.value(row, key)
        if key == "step":
            return Text("-" if value is None else f"{value:,.0f}")
        return Text(metrics.written(key, value), f"bold {colour}")
