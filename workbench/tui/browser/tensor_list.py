"""The browser's list of modules and tensors. It draws only the lines in view."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from rich.cells import set_cell_size
from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.message import Message
from textual.strip import Strip

from workbench.tensors.survey import Survey
from workbench.tui.browser.tree import Node
from workbench.tui.cursor_list import CursorList
from workbench.views.tensors.layout import TableLayout, fit, label
from workbench.views.tensors.names import shorten
from workbench.views.text import compact

MAX_NAME = 64


class NodeList(CursorList):
    COMPONENT_CLASSES: ClassVar[set[str]] = {"cursor"}
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter,space", "fold(None)", "Open", key_display="⏎"),
        Binding("right,l", "fold(True)", show=False),
        Binding("left,h", "fold(False)", show=False),
    ]

    @dataclass
    class Selected(Message):
        node: Node | None

    def __init__(self, survey: Survey, sort: str, descending: bool) -> None:
        super().__init__()
        self.survey, self.sort, self.descending = survey, sort, descending
        self.root = Node("", ())
        self.nodes: Sequence[Node] = ()
        self._page: tuple[object, TableLayout, list[str]] | None = None

    def show(self, root: Node, keep: Node | None = None) -> None:
        self.root, self._page = root, None
        self.nodes = list(root.visible(self.sort, self.descending))
        self.virtual_size = Size(0, len(self.nodes) + 1)
        self.select(self.nodes.index(keep) if keep else 0)

    def select(self, index: int) -> None:
        self.cursor = max(0, min(index, len(self.nodes) - 1))
        self.scroll_to_cursor()
        self.refresh()
        self.post_message(self.Selected(self.nodes[self.cursor] if self.nodes else None))

    def action_fold(self, is_open: bool | None) -> None:
        if not self.nodes:
            return
        node = self.nodes[self.cursor]
        if node.is_module and node.is_open != is_open:
            node.is_open = not node.is_open
            self.show(self.root, keep=node)
        elif is_open is False and node.parent and node.parent is not self.root:
            self.select(self.nodes.index(node.parent))

    def on_click(self, event: events.Click) -> None:
        if event.y and (index := self.scroll_offset.y + event.y - 1) < len(self.nodes):
            self.select(index)
            self.action_fold(None)

    def _in_view(self) -> tuple[TableLayout, list[str]]:
        top, width = self.scroll_offset.y, self.scrollable_content_region.width - 1
        if self._page is None or self._page[0] != (top, width, self.rows_in_view):
            nodes = self.nodes[top : top + self.rows_in_view]
            longest = max((2 * node.depth + len(node.label + label(node.row)) for node in nodes), default=0)
            layout = fit(self.survey, [node.row for node in nodes], width, longest, self.sort, is_steady=True)
            names = [""] * len(nodes)
            for depth in {node.depth for node in nodes}:
                peers = [index for index, node in enumerate(nodes) if node.depth == depth]
                room = max(8, min(MAX_NAME, width - layout.width) - 2 * depth)
                for index, name in zip(peers, shorten([nodes[at].label for at in peers], room), strict=True):
                    marker = ("▾" if nodes[index].is_open else "▸") if nodes[index].is_module else ""
                    names[index] = f"{marker:>{2 * depth - 1}} {name}"
            self._page = ((top, width, self.rows_in_view), layout, names)
        return self._page[1:]

    def render_line(self, y: int) -> Strip:
        layout, names = self._in_view()
        width = self.scrollable_content_region.width
        room, gap = max(8, min(MAX_NAME, width - 1 - layout.width)), " " * layout.gap
        if y == 0:
            arrow = "↓" if self.descending else "↑"
            segments = [Segment(f"  name{arrow * (self.sort == 'name')}".ljust(room))]
            for column, size in layout.widths.items():
                heading = column.pad(arrow * (column.field == self.sort) + column.heading, size)
                segments.append(Segment(heading.rjust(size + layout.gap)))
            style = Style(bold=True)
        elif y > len(names):
            return Strip.blank(width, self.rich_style)
        else:
            node = self.nodes[index := self.scroll_offset.y + y - 1]
            stats, name = node.row.measures.stats, names[y - 1]
            if not node.is_module and len(name + label(node.row)) <= room:
                name += label(node.row)
            colour = "red" if stats.finite < stats.count else None
            segments = [Segment(set_cell_size(name, room), Style(bold=node.is_module, color=colour))]
            for column, size in layout.widths.items():
                text = layout.cells[column][y - 1]
                look = column.style_of(text)
                if node.is_module and column.field == "shape":
                    text, look = f"({compact(node.row.members)})", Style(dim=True)
                segments.append(Segment(gap + column.pad(text, size), look))
            style = self.get_component_rich_style("cursor") if index == self.cursor else Style()
        return Strip(segments).adjust_cell_length(width).apply_style(self.rich_style + style)
