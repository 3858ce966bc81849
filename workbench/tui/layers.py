"""The layers view: a heat map of one parameter statistic, by layer and step."""

from collections.abc import Iterable, Iterator
from typing import ClassVar

import numpy as np
from rich.segment import Segment
from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from workbench.runs.layers import pooled
from workbench.runs.lines import size_of
from workbench.tui.canvas import Canvas, Line, left_and_right
from workbench.tui.pane import Pane
from workbench.tui.parameters import STATISTIC_TITLES, why_no_statistics
from workbench.views import ticks
from workbench.views.heat import HeatGrid, middle_pixel
from workbench.views.plot import style_of
from workbench.views.tensors.names import shorten
from workbench.views.text import inline, number

STATISTICS = ("update_ratio", "grad_norm", "std", "largest")
MIN_WIDTH = 30
MIN_HEIGHT = 4


class HeatMap(Canvas):
    """The map, with a row for each group of tensors, a step axis, and the value under the cursor."""

    statistic_index = 0
    """Which of the recorded `STATISTICS` is shown. It wraps around."""
    by_kind = False
    is_relative = False
    """Whether each row is coloured against its own median."""
    cursor_row = 0
    cursor_column = -1
    """It counts from the end, so that a cursor on the newest step stays there as the run goes on."""

    _grid: HeatGrid | None = None
    _drawn_from: object = None

    def change_key(self) -> object:
        return size_of(self.watched.reader.attempt.parameters)

    def draw(self, width: int, height: int) -> Iterable[Line]:
        tensors = self.watched.tensors
        recorded = [name for name in STATISTICS if tensors.is_known(name).any()]
        if not recorded or width < MIN_WIDTH or height < MIN_HEIGHT:
            self._grid = None
            self.set_titles(Text("layers", "bold"))
            return self.notice("" if recorded else why_no_statistics(self.watched.reader), width, height)

        statistic = recorded[self.statistic_index % len(recorded)]
        inputs = tensors, statistic, self.by_kind, self.is_relative, width, height, self.palette
        if not self._grid or self._drawn_from != inputs:
            self._drawn_from = inputs
            self._groups, values = pooled(tensors, statistic, self.by_kind)
            has_values = tensors.is_known(statistic).any(1)  # a resume's first record has no gradient
            self._steps = tensors.steps[has_values]
            self._values = values[:, has_values]
            self._label_width = min(max(map(len, self._groups)), width // 4) + 2
            grid_width = width - self._label_width
            self._grid = HeatGrid(self._values, self.is_relative, grid_width, height - 2, self.palette)

        note = "by kind and step" if self.by_kind else "by layer and step"
        self.set_titles(self.title_with_note(STATISTIC_TITLES[statistic], note))
        self.cursor_row = min(max(self.cursor_row, 0), len(self._groups) - 1)
        self.cursor_column = min(max(self.cursor_column, -len(self._steps)), -1)
        return [
            *self._labelled_lines(self._grid),
            self._step_axis(self._grid),
            left_and_right(self._value_at_cursor(), self._grid.legend(), width),
        ]

    def _labelled_lines(self, grid: HeatGrid) -> Iterator[Line]:
        def line_of(row: int) -> int:
            return middle_pixel(grid.rows, row) // 2  # a line holds two rows of pixels

        # Where groups share a line, it is named after the one under the cursor, or else after the first.
        names = shorten(self._groups, self._label_width - 2)
        cursor_line = line_of(self.cursor_row)
        labels = {cursor_line: names[self.cursor_row]}
        for row, name in enumerate(names):
            labels.setdefault(line_of(row), name)

        for index, line in enumerate(grid.lines):
            if index == cursor_line:
                pointer, style = " ▸", f"bold {self.palette.orange}"
            else:
                pointer, style = "  ", self.palette.muted
            label = Text(labels.get(index, "") + pointer)
            label.align("right", self._label_width)
            yield [Segment(label.plain, style_of(style)), *line]

    def _step_axis(self, grid: HeatGrid) -> Text:
        steps = self._steps
        width = len(grid.columns)
        cells = [" "] * width
        cells[middle_pixel(grid.columns, self.cursor_column % len(steps))] = "▴"
        for value, label in ticks.linear(steps[0], max(steps[-1], steps[0] + 1), width // 12, integers=True):
            # The columns are records, which need not be evenly spaced. So a tick goes to the nearest record,
            # and takes that record's own step if the round number is too far off.
            nearest = int(np.abs(steps - value).argmin())
            if abs(steps[nearest] - value) > (steps[-1] - steps[0]) / 100:
                label = str(steps[nearest])
            start = max(middle_pixel(grid.columns, nearest) - len(label) // 2, 0)
            end = start + len(label)
            if end <= width and set(cells[max(start - 1, 0) : end + 1]) == {" "}:
                cells[start:end] = label
        text = Text(" " * self._label_width + "".join(cells), self.palette.muted)
        text.highlight_words(["▴"], f"bold {self.palette.orange}")
        return text

    def _value_at_cursor(self) -> Text:
        value = self._values[self.cursor_row, self.cursor_column]
        if np.isnan(value):
            text = "not recorded"
        elif np.isinf(value):
            text = "not finite"
        else:
            text = number(value, 3)
        where = f"{self._groups[self.cursor_row]} at step {self._steps[self.cursor_column]:,}: "
        return Text.assemble(inline(where), (text, "bold"))

    def on_click(self, event: events.Click) -> None:
        if not self._grid:
            return
        x = event.x - self.gutter.left - self._label_width
        y = event.y - self.gutter.top
        if 0 <= x < len(self._grid.columns) and 0 <= y < len(self._grid.lines):
            self.cursor_row = int(self._grid.rows[2 * y])
            self.cursor_column = int(self._grid.columns[x]) - len(self._steps)
            self.show()


class LayersPane(Pane, can_focus=True):
    """The layers view."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("right", "move(0, 1)", "cursor", key_display="←→↑↓", tooltip="Move the cursor"),
        Binding("left", "move(0, -1)", show=False),
        Binding("up", "move(-1, 0)", show=False),
        Binding("down", "move(1, 0)", show=False),
        Binding(
            "m", "next_statistic", "statistic", tooltip="Update / weight, grad norm, std or largest magnitude"
        ),
        Binding("g", "toggle_grouping", "layer/kind", tooltip="Group the tensors by layer or by kind"),
        Binding("c", "toggle_contrast", "contrast", tooltip="Colour each row against its own median"),
    ]

    def compose(self) -> ComposeResult:
        self.heat_map = HeatMap(self.watched, classes="panel")
        yield self.heat_map

    def action_move(self, rows: int, columns: int) -> None:
        """Move the cursor. The map keeps it within its edges when it is drawn."""
        self.heat_map.cursor_row += rows
        self.heat_map.cursor_column += columns
        self.show()

    def action_next_statistic(self) -> None:
        """Show the next statistic that the run has recorded."""
        self.heat_map.statistic_index += 1
        self.show()

    def action_toggle_grouping(self) -> None:
        """Group the tensors by kind, or again by layer."""
        self.heat_map.by_kind = not self.heat_map.by_kind
        self.show()

    def action_toggle_contrast(self) -> None:
        """Colour each row against its own median, or again on one scale for all."""
        self.heat_map.is_relative = not self.heat_map.is_relative
        self.show()
