"""Every tensor's statistics, and the history of the one under the cursor."""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from typing import ClassVar

import numpy as np
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal

from workbench.runs.step_files import size_of
from workbench.tui.canvas import Canvas, Line
from workbench.tui.chart import SMALLEST
from workbench.tui.pane import Searchable
from workbench.tui.table import Column, Table
from workbench.tui.watched import Watched
from workbench.views import plot
from workbench.views.bars import sparkline
from workbench.views.tensor_names import shorten
from workbench.views.text import counted, inline, number

STATISTICS = {
    "mean": "mean",
    "std": "std",
    "largest": "largest",
    "grad_norm": "grad norm",
    "update_ratio": "update",
}
MEANINGS = STATISTICS | {"largest": "largest value", "update_ratio": "update / weight"}


def no_statistics(watched: Watched) -> str:
    if watched.reader.job.settings.get("train", {}).get("stats_every") == 0:
        return "Parameter statistics are off: train.stats_every is 0"
    return "No parameter statistics" + (" yet" if watched.reader.is_live else " were recorded")


class TensorTable(Table):
    """A row is a tensor's number."""

    def __init__(self, watched: Watched) -> None:
        super().__init__(watched, classes="panel")
        self.search = ""
        self._names: tuple[object, list[str]] = None, []

    def stamp(self) -> object:
        return size_of(self.watched.reader.attempt.parameters)

    def empty(self) -> str:
        return "No tensor matches" if self.search else no_statistics(self.watched)

    @property
    def statistic(self) -> str:
        """The one whose history is drawn."""
        return self.sort if self.sort in STATISTICS else "grad_norm" if self._has("grad_norm") else "std"

    def _has(self, name: str) -> bool:
        return bool(self.tensors.is_known(name).any())

    def draw(self, width: int, height: int) -> Sequence[int]:
        self.tensors = tensors = self.watched.tensors
        self._entitle()
        if not len(tensors.steps):
            return []
        matches = re.compile(fnmatch.translate(f"*{self.search}*"), re.IGNORECASE).match
        rows = [row for row, name in enumerate(tensors.names) if matches(f"{name} {tensors.faults[row]}")]
        if self.sort in STATISTICS:
            values, known = tensors[self.sort][-1], tensors.is_known(self.sort)[-1]
            keys = np.where(np.isnan(values), np.inf, values) * (-1 if self.descending else 1)
            return sorted(rows, key=lambda row: (not known[row], keys[row]))
        return sorted(rows[:: -1 if self.descending else 1], key=lambda row: not tensors.faults[row])

    def _entitle(self) -> None:
        tensors, palette = self.tensors, self.palette
        title, verdict = Text.assemble(("parameters", "bold")), Text()
        if len(tensors.steps):
            dtypes = ", ".join(sorted(set(tensors.dtypes)))
            about = f" at step {tensors.steps[-1]:,} · {counted(len(tensors.names), 'tensor')} · {dtypes}"
            title.append_text(inline(about, palette.muted))
            faults = [
                f"{tensors.faults.count(fault)} {fault}" for fault in sorted(set(tensors.faults) - {""})
            ]
            verdict = (
                Text(" · ".join(faults), f"bold {palette.bad}")
                if faults
                else Text("all finite", palette.green)
            )
        self.entitle(title, verdict)

    def columns(self) -> Sequence[Column]:
        tensors, needs = self.tensors, {"mean": 2, "std": 1, "largest": 1}
        longest, fault = max(map(len, tensors.names), default=0), max(map(len, tensors.faults), default=0)
        shape = max((len("×".join(map(str, shape))) for shape in tensors.shapes), default=0)
        return [
            Column("name", "name", 20 if self.width < 95 else min(longest, 34), widest=longest),
            *([Column("fault", "fault", fault)] if fault else []),
            Column("shape", "shape", max(shape, 5), True, need=4),
            *(
                Column(
                    key,
                    heading,
                    max(len(heading) + 1, 9 if key == "mean" else 8),
                    True,
                    (key != self.sort) * needs.get(key, 0),
                )
                for key, heading in STATISTICS.items()
                if self._has(key)
            ),
            Column("history", f"{STATISTICS[self.statistic]} history", 17, need=3, widest=120),
        ]

    def cell(self, row: int, key: str, width: int) -> Text:
        tensors, palette = self.tensors, self.palette
        look = {"": "", "dead": palette.orange}.get(tensors.faults[row], palette.bad)
        if key == "name":
            if self._names[0] != (tensors.names, width):
                self._names = (tensors.names, width), shorten(tensors.names, width)
            return Text(self._names[1][row], look)
        if key == "history":
            values = tensors[self.statistic][:, row][tensors.is_known(self.statistic)[:, row]]
            return sparkline(values, width, palette.faded(palette.blue), palette)
        if key in ("fault", "shape"):
            text = tensors.faults[row] if key == "fault" else "×".join(map(str, tensors.shapes[row]))
            return inline(text, look or palette.muted)
        return (
            Text(number(tensors[key][-1, row], 3), look)
            if tensors.is_known(key)[-1, row]
            else Text("-", palette.muted)
        )

    def action_sort(self, key: str) -> None:
        if key in STATISTICS or key == "name":
            self.descending = not self.descending if key == self.sort else key != "name"
            self.sort = key
            self.show()
            self.select(0)


class History(Canvas):
    def __init__(self, table: TensorTable, place: int) -> None:
        super().__init__(table.watched, classes="panel" if place < 2 else "panel spare")
        self.table, self.place = table, place

    def draw(self, width: int, height: int) -> Iterable[Line]:
        if (row := self.table.row) is None or width < SMALLEST[0] or height < SMALLEST[1]:
            self.entitle(Text())
            return []
        order = [self.table.statistic, "grad_norm", "update_ratio", "largest", "std", "mean"]
        if not self.screen.has_class("-narrow"):
            order = list(STATISTICS)
        name, tensors, palette = list(dict.fromkeys(order))[self.place], self.table.tensors, self.palette
        known = tensors.is_known(name)[:, row]
        whose = inline(shorten([tensors.names[row]], width - 6)[0], palette.muted)
        self.entitle(Text(MEANINGS[name], "bold"), None if self.place else whose)
        if not known.any():
            return self.notice("Frozen, or not recorded", width, height)
        line = plot.Line(tensors.steps[known], tensors[name][known, row], palette.of_metric(name))
        return plot.Picture(plot.Plot([line], (0, max(tensors.steps[-1], 1)), palette), width, height).lines()


class Parameters(Searchable):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("s", "sort", "sort", tooltip="Sort by the next column"),
        Binding("v", "reverse", "reverse", tooltip="Reverse the order"),
    ]

    def compose(self) -> ComposeResult:
        self.table = TensorTable(self.watched)
        yield self.table
        yield Horizontal(*(History(self.table, place) for place in range(len(STATISTICS))))
        yield self.search

    def show(self) -> None:
        self.table.search = self.search.value
        self.table.show()

    def on_table_moved(self) -> None:
        for history in self.query(History):
            history.show()

    def action_sort(self) -> None:
        keys = ["name", *(column.key for column in self.table.columns() if column.key in STATISTICS)]
        self.table.action_sort(
            keys[(keys.index(self.table.sort) + 1 if self.table.sort in keys else 1) % len(keys)]
        )

    def action_reverse(self) -> None:
        self.table.sort = self.table.sort or "name"
        self.table.action_sort(self.table.sort)
