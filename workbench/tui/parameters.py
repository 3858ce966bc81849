"""The parameters view: a table of every tensor's newest statistics, and charts of the selected tensor."""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from typing import ClassVar

import numpy as np
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal

from workbench.runs.lines import size_of
from workbench.runs.reader import RunReader
from workbench.runs.tensor_history import PROBLEMS, TensorSeries
from workbench.tui.canvas import Canvas, Line
from workbench.tui.pane import SearchablePane
from workbench.tui.table import CursorTable, TableColumn
from workbench.tui.watched import WatchedRuns
from workbench.views.bars import sparkline
from workbench.views.plot import DrawnPlot, Plot, Series, has_room
from workbench.views.tensors.names import shorten
from workbench.views.text import counted, inline, number

STATISTIC_HEADINGS = {
    "mean": "mean",
    "std": "std",
    "largest": "max |w|",
    "grad_norm": "grad norm",
    "update_ratio": "|Δw|/|w|",
}
"""The statistics in the table, with headings that are short enough for all to fit into 80 columns."""
STATISTIC_TITLES = STATISTIC_HEADINGS | {"largest": "largest magnitude", "update_ratio": "update / weight"}
"""Their names where there is more room."""
CHARTS_WHEN_NARROW = 2
_DISPENSABILITY = {"largest": 1, "std": 2, "mean": 3, "history": 4, "shape": 5}


def why_no_statistics(reader: RunReader) -> str:
    """Explain to the user why a run has no parameter statistics."""
    if not reader.is_external and reader.job.settings["train"]["stats_every"] == 0:
        return "Parameter statistics are off: train.stats_every is 0"
    return "No parameter statistics yet" if reader.is_live else "No parameter statistics were recorded"


def _shape_text(shape: list[int]) -> str:
    return "×".join(map(str, shape))


class ParameterTable(CursorTable):
    """The table of tensors. Each of its rows is a tensor's index in `tensors`."""

    tensors: TensorSeries
    """The statistics that were last drawn."""

    def __init__(self, watched: WatchedRuns) -> None:
        super().__init__(watched, classes="panel")
        self.search = ""
        """Part of a tensor's name or problem, in which `*` is a wildcard."""
        self._short_names: list[str] = []
        self._shortened_from: object = None

    def change_key(self) -> object:
        return size_of(self.watched.reader.attempt.parameters)

    def empty_message(self) -> str:
        return "No tensor matches" if self.search else why_no_statistics(self.watched.reader)

    @property
    def main_statistic(self) -> str:
        """The statistic whose history the table draws: the one that it is sorted by, if any."""
        if self.sort_key in STATISTIC_HEADINGS:
            return self.sort_key
        return "grad_norm" if self._is_recorded("grad_norm") else "std"

    def _is_recorded(self, statistic: str) -> bool:
        return bool(self.tensors.is_known(statistic).any())

    def draw(self, width: int, height: int) -> Sequence[int]:
        self.tensors = tensors = self.watched.tensors
        self._show_summary()
        if not len(tensors.steps):
            return []
        pattern = re.compile(fnmatch.translate(f"*{self.search}*"), re.IGNORECASE)
        rows = [
            row for row, name in enumerate(tensors.names) if pattern.match(f"{name} {tensors.problems[row]}")
        ]
        if self.sort_key in STATISTIC_HEADINGS:
            # NaN counts as the largest value, and a tensor that has no value comes last either way.
            known = tensors.is_known(self.sort_key)[-1]
            values = tensors[self.sort_key][-1]
            ranks = np.where(np.isnan(values), np.inf, values)
            if self.descending:
                ranks = -ranks
            return sorted(rows, key=lambda row: (not known[row], ranks[row]))
        # Otherwise tensors with a problem come first, and the rest are in the model's order.
        if self.descending:
            rows.reverse()
        gravest_first = [*PROBLEMS, ""]
        return sorted(rows, key=lambda row: gravest_first.index(tensors.problems[row]))

    def _show_summary(self) -> None:
        """Say in the top border what was measured, and in the bottom one how many tensors have a problem."""
        tensors = self.tensors
        title = Text.assemble(("parameters", "bold"))
        if not len(tensors.steps):
            self.set_titles(title)
            return
        dtypes = ", ".join(sorted(set(tensors.dtypes)))
        note = f" at step {tensors.steps[-1]:,} · {counted(len(tensors.names), 'tensor')} · {dtypes}"
        title.append_text(inline(note, self.palette.muted))
        counts = [f"{tensors.problems.count(name)} {name}" for name in PROBLEMS if name in tensors.problems]
        if counts:
            self.set_titles(title, Text(" · ".join(counts), f"bold {self.palette.bad}"))
        else:
            self.set_titles(title, Text("all finite", self.palette.green))

    def columns(self) -> Sequence[TableColumn]:
        tensors = self.tensors
        dispensability = _DISPENSABILITY | {self.sort_key: 0}
        longest_name = max(map(len, tensors.names), default=0)
        name_width = 20 if self.text_width < 95 else min(longest_name, 34)
        columns = [TableColumn("name", "name", name_width, max_width=longest_name)]
        if any(tensors.problems):
            width = max(map(len, ["problem", *tensors.problems]))
            columns.append(TableColumn("problem", "problem", width))
        width = max(map(len, ["shape", *map(_shape_text, tensors.shapes)]))
        columns.append(TableColumn("shape", "shape", width, True, dispensability["shape"]))
        for key, heading in STATISTIC_HEADINGS.items():
            if self._is_recorded(key):
                value_width = 9 if key == "mean" else 8  # only the mean can have a minus sign
                width = max(len(heading) + 1, value_width)  # the heading may get the arrow of the sort
                columns.append(TableColumn(key, heading, width, True, dispensability.get(key, 0)))
        heading = f"{STATISTIC_HEADINGS[self.main_statistic]} history"
        columns.append(
            TableColumn("history", heading, 17, dispensability=dispensability["history"], max_width=120)
        )
        return columns

    def _short_name(self, row: int, width: int) -> str:
        # Names are shortened all together, so that they stay distinct. That is too slow to do for each cell.
        if self._shortened_from != (self.tensors.names, width):
            self._shortened_from = self.tensors.names, width
            self._short_names = shorten(self.tensors.names, width)
        return self._short_names[row]

    def cell(self, row: int, key: str, width: int) -> Text:
        tensors = self.tensors
        palette = self.palette
        problem = tensors.problems[row]
        style = ""
        if problem:
            style = palette.orange if problem == "dead" else palette.bad
        if key == "name":
            return Text(self._short_name(row, width), style)
        if key == "problem":
            return inline(problem, style or palette.muted)
        if key == "shape":
            return inline(_shape_text(tensors.shapes[row]), style or palette.muted)
        if key == "history":
            known = tensors.is_known(self.main_statistic)[:, row]
            values = tensors[self.main_statistic][known, row]
            return sparkline(values, width, palette.faded(palette.blue), palette)
        if not tensors.is_known(key)[-1, row]:
            return Text("-", palette.muted)
        return Text(number(tensors[key][-1, row], 3), style)

    def action_sort(self, key: str) -> None:
        if key != "name" and key not in STATISTIC_HEADINGS:
            return
        if key == self.sort_key:
            self.descending = not self.descending
        else:
            self.descending = key != "name"  # a statistic starts with its largest values
        self.sort_key = key
        self.show()
        self.select(0)


class StatisticChart(Canvas):
    """One of the row of charts under the table. It follows a statistic of the tensor under the cursor."""

    def __init__(self, table: ParameterTable, position: int) -> None:
        classes = "panel" if position < CHARTS_WHEN_NARROW else "panel wide-only"
        super().__init__(table.watched, classes=classes)
        self.table = table
        self.position = position

    @property
    def _statistic(self) -> str:
        order = list(STATISTIC_HEADINGS)
        if self.screen.has_class(
            "-narrow"
        ):  # only the first charts are in view, so they get the most telling
            order = [self.table.main_statistic, "grad_norm", "update_ratio", "largest", "std", "mean"]
        return list(dict.fromkeys(order))[self.position]

    def draw(self, width: int, height: int) -> Iterable[Line]:
        row = self.table.row
        if row is None or not has_room(width, height):
            self.set_titles(Text())
            return []
        statistic = self._statistic
        tensors = self.table.tensors
        tensor_name = None
        if self.position == 0:
            tensor_name = inline(shorten([tensors.names[row]], width - 6)[0], self.palette.muted)
        self.set_titles(Text(STATISTIC_TITLES[statistic], "bold"), tensor_name)

        known = tensors.is_known(statistic)[:, row]
        if not known.any():
            return self.notice("Frozen, or not recorded", width, height)
        series = Series(
            tensors.steps[known], tensors[statistic][known, row], self.palette.of_metric(statistic)
        )
        plot = Plot([series], (0, max(tensors.steps[-1], 1)), self.palette)
        return DrawnPlot(plot, width, height).lines()


class ParametersPane(SearchablePane):
    """The parameters view."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("s", "sort", "sort", tooltip="Sort by the next column"),
        Binding("v", "reverse", "reverse", tooltip="Reverse the order"),
    ]

    def compose(self) -> ComposeResult:
        self.table = ParameterTable(self.watched)
        yield self.table
        yield Horizontal(*(StatisticChart(self.table, index) for index in range(len(STATISTIC_HEADINGS))))
        yield self.search

    def show(self) -> None:
        self.table.search = self.search.value
        self.table.show()  # which posts `Moved`, and so draws the charts

    def on_cursor_table_moved(self) -> None:
        for chart in self.query(StatisticChart):
            chart.show()

    def action_sort(self) -> None:
        """Sort by the next statistic, and after the last by name."""
        table = self.table
        if not table.lines:
            return
        keys = ["name", *(column.key for column in table.columns() if column.key in STATISTIC_HEADINGS)]
        current = keys.index(table.sort_key) if table.sort_key in keys else 0
        table.action_sort(keys[(current + 1) % len(keys)])

    def action_reverse(self) -> None:
        """Reverse the table's order."""
        self.table.sort_key = self.table.sort_key or "name"
        self.table.action_sort(self.table.sort_key)
