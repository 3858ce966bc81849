"""Every tensor's statistics, and the history of the one under the cursor."""

from collections.abc import Iterable
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal

from workbench.tui.canvas import Canvas, Line
from workbench.tui.chart import SMALLEST
from workbench.tui.pane import Searchable
from workbench.tui.tensor_table import MEANINGS, STATISTICS, ParameterTable
from workbench.views import plot
from workbench.views.tensors.names import shorten
from workbench.views.text import inline


class History(Canvas):
    def __init__(self, table: ParameterTable, place: int) -> None:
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
        self.table = ParameterTable(self.watched)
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
        if not self.table.lines:
            return
        keys = ["name", *(column.key for column in self.table.columns() if column.key in STATISTICS)]
        self.table.action_sort(
            keys[(keys.index(self.table.sort) + 1 if self.table.sort in keys else 1) % len(keys)]
        )

    def action_reverse(self) -> None:
        self.table.sort = self.table.sort or "name"
        self.table.action_sort(self.table.sort)
