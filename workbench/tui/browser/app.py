"""The app of `wb inspect --tui`: a tree of modules to search and sort, over the selection's histogram."""

from collections.abc import Sequence
from typing import ClassVar

from rich.console import Group
from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.timer import Timer
from textual.widgets import Footer, Input, Static

from workbench.tensors.rows import TensorRow, matcher
from workbench.tensors.survey import Survey
from workbench.tui.browser.detail import Detail
from workbench.tui.browser.tensor_list import NodeList
from workbench.tui.browser.tree import flat, tree
from workbench.views.tensors.columns import columns
from workbench.views.tensors.verdict import headline, title, totals, verdict

TYPING_PAUSE_SECONDS = 0.15
"""The search runs once typing has paused this long, since it takes a while in 100,000 names."""


class Browser(App[None]):
    """The browser of a checkpoint's measurements, `survey`. `rows` are its rows, or groups of them."""

    CSS_PATH = "browser.tcss"
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = "NodeList"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("slash", "search", "Search"),
        Binding("s", "sort(1)", "Sort"),
        Binding("S", "sort(-1)", show=False),
        Binding("r", "reverse", "Reverse"),
        Binding("f", "flatten", "Flat/tree"),
        Binding("v", "verdict", "Verdict"),
        Binding("escape", "clear", show=False),
        Binding("q,ctrl+c", "quit", "Quit"),
    ]

    def __init__(
        self, survey: Survey, rows: Sequence[TensorRow], sort: str = "name", descending: bool = False
    ) -> None:
        super().__init__()
        self.survey = survey
        self.rows = rows
        self.is_flat = sort != "name"  # a tree sorts only siblings, and would hide the extremes
        self.listing = NodeList(survey, sort, descending)
        self.detail = Detail(survey)
        self.search = Input(placeholder="Part of a name; * is a wildcard", compact=True)
        self._search_timer: Timer | None = None
        self._listed_search = ""

    def compose(self) -> ComposeResult:
        header = Text.assemble(title(self.survey), "\n", headline(self.survey), "  ", totals(self.survey))
        yield Static(header, id="title")
        yield self.search
        yield self.listing
        yield self.detail
        with VerticalScroll(id="verdict") as panel:
            panel.border_title = "Verdict"
            yield Static(Group(*verdict(self.survey)))
        yield Footer()

    def on_mount(self) -> None:
        self.modules = tree(self.rows, self.size.height // 2)
        self._update_list()

    def _update_list(self) -> None:
        """List the tensors that match the search, or else all of them, flat or as a tree."""
        self._listed_search = self.search.value
        if self.search.value:
            matches = matcher([self.search.value])
            self.listing.show(flat([row for row in self.rows if matches(row.name)]))
        else:
            self.listing.show(flat(self.rows) if self.is_flat else self.modules)

    def on_node_list_selected(self, message: NodeList.Selected) -> None:
        self.detail.show(message.node)

    def on_input_changed(self) -> None:
        if self._search_timer:
            self._search_timer.stop()
        if self.search.value != self._listed_search:  # an Input also reports its first, empty value
            self._search_timer = self.set_timer(TYPING_PAUSE_SECONDS, self._update_list)

    def on_input_submitted(self) -> None:
        self.search.display = bool(self.search.value)
        self.listing.focus()

    def action_search(self) -> None:
        """Show the search box, and move the focus to it."""
        self.search.display = True
        self.search.focus()

    def action_clear(self) -> None:
        """Clear and hide the search, and close the verdict."""
        self.search.value = ""
        self.search.display = False
        self.screen.remove_class("verdict")
        self.listing.focus()

    def action_sort(self, step: int) -> None:
        """Sort by the next column, or with a `step` of -1 by the previous one."""
        fields = ["name", *(column.field for column in columns(self.survey, is_tight=True))]
        current = fields.index(self.listing.sort) if self.listing.sort in fields else 0
        self.listing.sort = fields[(current + step) % len(fields)]
        # The extreme values come first: the largest, but for `min` the smallest.
        self.listing.descending = self.listing.sort not in ("name", "dtype", "min")
        self.listing.show(self.listing.root)

    def action_reverse(self) -> None:
        """Reverse the direction of the sort."""
        self.listing.descending = not self.listing.descending
        self.listing.show(self.listing.root)

    def action_flatten(self) -> None:
        """Switch between the tree of modules and a flat list of tensors."""
        self.is_flat = not self.is_flat
        self._update_list()

    def action_verdict(self) -> None:
        """Switch the lower panel between the histogram and the verdict, which lists what is wrong."""
        self.screen.toggle_class("verdict")
