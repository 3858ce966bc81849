"""The browser's list of modules and tensors. It draws only the lines in view."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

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
from workbench.views.tensors.layout import TableLayout, fit, name_suffix
from workbench.views.tensors.names import shorten
from workbench.views.text import compact

MIN_NAME_WIDTH = 8
MAX_NAME_WIDTH = 64


class _Page(NamedTuple):
    """The nodes that are in view, laid out."""

    viewport: tuple[int, int, int]
    """The first node's index, the width and the number of lines that it was laid out for."""
    layout: TableLayout
    name_width: int
    names: list[str]
    """Each node's label, indented and shortened."""


def _marker(node: Node) -> str:
    if not node.is_module:
        return ""
    return "▾" if node.is_open else "▸"


def _indented_names(nodes: Sequence[Node], width: int) -> list[str]:
    """Indent each node's label by its depth, and shorten it so that no two labels of one depth look alike."""
    names = [""] * len(nodes)
    for depth in {node.depth for node in nodes}:
        indent = 2 * depth
        indices = [index for index, node in enumerate(nodes) if node.depth == depth]
        labels = shorten([nodes[index].label for index in indices], max(MIN_NAME_WIDTH, width - indent))
        for index, label in zip(indices, labels, strict=True):
            names[index] = f"{_marker(nodes[index]):>{indent - 1}} {label}"
    return names


class NodeList(CursorList):
    """A line of headings over the visible nodes of a tree, with a cursor that opens and closes modules."""

    COMPONENT_CLASSES: ClassVar[set[str]] = {"cursor"}
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter,space", "set_open(None)", "Open", key_display="⏎"),
        Binding("right,l", "set_open(True)", show=False),
        Binding("left,h", "set_open(False)", show=False),
    ]

    @dataclass
    class Selected(Message):
        """The message that the cursor is on `node`, which is None if the list is empty."""

        node: Node | None

    def __init__(self, survey: Survey, sort: str, descending: bool) -> None:
        super().__init__()
        self.survey = survey
        self.sort = sort
        self.descending = descending
        self.root = Node("", ())
        self.nodes: Sequence[Node] = ()
        self._page: _Page | None = None

    def show(self, root: Node, keep: Node | None = None) -> None:
        """List the visible nodes under `root`, with the cursor on `keep` or else on the first."""
        self.root = root
        self.nodes = list(root.visible(self.sort, self.descending))
        self._page = None
        self.virtual_size = Size(0, len(self.nodes) + 1)  # one more for the headings
        self.select(self.nodes.index(keep) if keep else 0)

    def select(self, index: int) -> None:
        self.cursor = max(0, min(index, len(self.nodes) - 1))
        self.scroll_to_cursor()
        self.refresh()
        self.post_message(self.Selected(self.nodes[self.cursor] if self.nodes else None))

    def action_set_open(self, is_open: bool | None) -> None:
        """Open or close the selected module; None toggles it. With nothing to close, go to the parent."""
        if not self.nodes:
            return
        node = self.nodes[self.cursor]
        if node.is_module and node.is_open != is_open:
            node.is_open = not node.is_open
            self.show(self.root, keep=node)
        elif is_open is False and node.parent and node.parent is not self.root:
            self.select(self.nodes.index(node.parent))

    def on_click(self, event: events.Click) -> None:
        index = self.scroll_offset.y + event.y - 1
        if event.y and index < len(self.nodes):  # line 0 holds the headings
            self.select(index)
            self.action_set_open(None)

    def _current_page(self) -> _Page:
        """Lay out the nodes in view. Textual asks for one line at a time, so the result is kept."""
        top = self.scroll_offset.y
        width = self.scrollable_content_region.width - 1
        viewport = (top, width, self.rows_in_view)
        if self._page is None or self._page.viewport != viewport:
            nodes = self.nodes[top : top + self.rows_in_view]
            lengths = [2 * node.depth + len(node.label + name_suffix(node.row)) for node in nodes]
            rows = [node.row for node in nodes]
            layout = fit(self.survey, rows, width, max(lengths, default=0), keep=self.sort, is_steady=True)
            name_width = max(MIN_NAME_WIDTH, min(MAX_NAME_WIDTH, width - layout.width))
            self._page = _Page(viewport, layout, name_width, _indented_names(nodes, name_width))
        return self._page

    def _sort_arrow(self, field: str) -> str:
        if field != self.sort:
            return ""
        return "↓" if self.descending else "↑"

    def _heading_segments(self, page: _Page) -> list[Segment]:
        segments = [Segment(f"  name{self._sort_arrow('name')}".ljust(page.name_width))]
        for column, size in page.layout.widths.items():
            heading = column.pad(self._sort_arrow(column.field) + column.heading, size)
            segments.append(Segment(heading.rjust(size + page.layout.gap)))  # the arrow may use the gap
        return segments

    def _node_segments(self, page: _Page, node: Node, index_in_page: int) -> list[Segment]:
        name = page.names[index_in_page]
        suffix = name_suffix(node.row)
        if not node.is_module and len(name + suffix) <= page.name_width:
            name += suffix
        stats = node.row.measures.stats
        name_style = Style(bold=node.is_module, color="red" if stats.finite < stats.count else None)
        segments = [Segment(set_cell_size(name, page.name_width), name_style)]
        for column, size in page.layout.widths.items():
            text = page.layout.cells[column][index_in_page]
            style = column.style_of(text)
            if node.is_module and column.field == "shape":  # a module shows its number of tensors there
                text = f"({compact(node.row.tensor_count)})"
                style = Style(dim=True)
            segments.append(Segment(" " * page.layout.gap + column.pad(text, size), style))
        return segments

    def render_line(self, y: int) -> Strip:
        page = self._current_page()
        width = self.scrollable_content_region.width
        if y > len(page.names):
            return Strip.blank(width, self.rich_style)
        if y == 0:
            segments = self._heading_segments(page)
            style = Style(bold=True)
        else:
            index = self.scroll_offset.y + y - 1
            segments = self._node_segments(page, self.nodes[index], y - 1)
            style = self.get_component_rich_style("cursor") if index == self.cursor else Style()
        return Strip(segments).adjust_cell_length(width).apply_style(self.rich_style + style)
