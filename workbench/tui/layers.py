"""The heat map of a statistic, by layer and step."""

from collections.abc import Iterable, Iterator
from typing import ClassVar

import numpy as np
from rich.segment import Segment
from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from workbench.runs.layers import pooled
from workbench.runs.step_files import size_of
from workbench.tui.canvas import Canvas, Line, spread
from workbench.tui.pane import Pane
from workbench.tui.tensor_table import MEANINGS, no_statistics
from workbench.views import ticks
from workbench.views.heat import Heat, middle_of
from workbench.views.plot import style_of
from workbench.views.tensors.names import shorten
from workbench.views.text import inline, number

MEASURES = ("update_ratio", "grad_norm", "std", "largest")


class HeatMap(Canvas):
    measure, by_kind, is_relative = 0, False, False
    row, column = 0, -1
    """The cursor: a group, and a record counted from the end."""
    heat: Heat | None = None
    _drawn_from: object = None

    def stamp(self) -> object:
        return size_of(self.watched.reader.attempt.parameters)

    def draw(self, width: int, height: int) -> Iterable[Line]:
        tensors, palette = self.watched.tensors, self.palette
        measures = [name for name in MEASURES if tensors.is_known(name).any()]
        if not measures or width < 30 or height < 4:
            self.heat = None
            self.entitle(Text("layers", "bold"))
            return self.notice("" if measures else no_statistics(self.watched), width, height)
        name = measures[self.measure % len(measures)]
        source = tensors, name, self.by_kind, self.is_relative, width, height, palette
        if not self.heat or self._drawn_from != source:
            self.groups, values = pooled(tensors, name, self.by_kind)
            known = tensors.is_known(name).any(1)  # a resume's first record has no gradient
            self._drawn_from, self.steps, self.values = source, tensors.steps[known], values[:, known]
            self.left = min(max(map(len, self.groups)), width // 4) + 2
            self.heat = Heat(self.values, self.is_relative, width - self.left, height - 2, palette)
        about = " by kind and step" if self.by_kind else " by layer and step"
        self.entitle(Text.assemble((MEANINGS[name], "bold"), (about, palette.muted)))
        self.row = min(max(self.row, 0), len(self.groups) - 1)
        self.column = min(max(self.column, -len(self.steps)), -1)
        return [
            *self._labelled(self.heat),
            self._axis(self.heat),
            spread(self._readout(), self.heat.key(palette), width),
        ]

    def _labelled(self, heat: Heat) -> Iterator[Line]:
        names, chosen = shorten(self.groups, self.left - 2), middle_of(heat.rows, self.row) // 2
        labels = {
            middle_of(heat.rows, row) // 2: names[row] for row in [*reversed(range(len(names))), self.row]
        }
        for index, line in enumerate(heat.lines):
            label = Text(labels.get(index, "") + (" ▸" if index == chosen else "  "))
            label.align("right", self.left)
            look = f"bold {self.palette.orange}" if index == chosen else self.palette.muted
            yield [Segment(label.plain, style_of(look)), *line]

    def _axis(self, heat: Heat) -> Text:
        steps, width = self.steps, len(heat.columns)
        cells, cursor = [" "] * width, middle_of(heat.columns, self.column % len(steps))
        cells[cursor] = "▴"
        for value, label in ticks.linear(steps[0], max(steps[-1], steps[0] + 1), width // 12, whole=True):
            record = int(np.abs(steps - value).argmin())
            if abs(steps[record] - value) > (steps[-1] - steps[0]) / 100:
                label = str(steps[record])
            start = max(middle_of(heat.columns, record) - len(label) // 2, 0)
            is_free = set(cells[max(start - 1, 0) : start + len(label) + 1]) == {" "}
            if start + len(label) <= width and is_free:
                cells[start : start + len(label)] = label
        text = Text(" " * self.left + "".join(cells), self.palette.muted)
        text.highlight_words(["▴"], f"bold {self.palette.orange}")
        return text

    def _readout(self) -> Text:
        value = self.values[self.row, self.column]
        said = "not recorded" if np.isnan(value) else "not finite" if np.isinf(value) else number(value, 3)
        return Text.assemble(
            inline(f"{self.groups[self.row]} at step {self.steps[self.column]:,}: "), (said, "bold")
        )

    def on_click(self, event: events.Click) -> None:
        if heat := self.heat:
            x, y = event.x - self.gutter.left - self.left, event.y - self.gutter.top
            if 0 <= x < len(heat.columns) and 0 <= y < len(heat.lines):
                self.row, self.column = int(heat.rows[2 * y]), int(heat.columns[x]) - len(self.steps)
                self.show()


class Layers(Pane, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("right", "move(0, 1)", "cursor", key_display="←→↑↓", tooltip="Move the cursor"),
        Binding("left", "move(0, -1)", show=False),
        Binding("up", "move(-1, 0)", show=False),
        Binding("down", "move(1, 0)", show=False),
        Binding("m", "measure", "measure", tooltip="Update / weight, gradient norm, std or largest value"),
        Binding("g", "switch('by_kind')", "layer/kind", tooltip="Group the tensors by layer or by kind"),
        Binding("c", "switch('is_relative')", "contrast", tooltip="Colour each row against its own median"),
    ]

    def compose(self) -> ComposeResult:
        self.map = HeatMap(self.watched, classes="panel")
        yield self.map

    def action_move(self, rows: int, columns: int) -> None:
        self.map.row, self.map.column = self.map.row + rows, self.map.column + columns
        self.show()

    def action_measure(self) -> None:
        self.map.measure += 1
        self.show()

    def action_switch(self, name: str) -> None:
        setattr(self.map, name, not getattr(self.map, name))
        self.show()
