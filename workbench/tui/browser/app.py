"""`wb inspect --tui`: the module tree, search, sorting, and the selected tensor's histogram."""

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
from workbench.views.tensors.names import one_line
from workbench.views.tensors.verdict import headline, totals, verdict

TYPING_PAUSE_SECONDS = 0.15


class Browser(App[None]):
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
        self.survey, self.rows = survey, rows
        self.is_flat = sort != "name"
        self.listing, self.detail = NodeList(survey, sort, descending), Detail(survey)
        self.search = Input(placeholder="Part of a name; * is a wildcard", compact=True)
        self._typing: Timer | None = None
        self._searched = ""

    def compose(self) -> ComposeResult:
        title = Text.assemble((one_line(self.survey.where), "bold"), (f"  {self.survey.kind}", "dim"))
        yield Static(Text.assemble(title, "\n", headline(self.survey), "  ", totals(self.survey)), id="title")
        yield self.search
        yield self.listing
        yield self.detail
        with VerticalScroll(id="verdict") as panel:
            panel.border_title = "Verdict"
            yield Static(Group(*verdict(self.survey)))
        yield Footer()

    def on_mount(self) -> None:
        self.modules = tree(self.rows, self.size.height // 2)
        self._list()

    def _list(self) -> None:
        self._searched = self.search.value
        if self.search.value:
            matches = matcher([self.search.value])
            self.listing.show(flat([row for row in self.rows if matches(row.name)]))
        else:
            self.listing.show(flat(self.rows) if self.is_flat else self.modules)

    def on_node_list_selected(self, message: NodeList.Selected) -> None:
        self.detail.show(message.node)

    def on_input_changed(self) -> None:
        if self._typing:
            self._typing.stop()
        if self.search.value != self._searched:  # an Input also reports its first, empty value
            self._typing = self.set_timer(TYPING_PAUSE_SECONDS, self._list)

    def on_input_submitted(self) -> None:
        self.search.display = bool(self.search.value)
        self.listing.focus()

    def action_search(self) -> None:
        self.search.display = True
        self.search.focus()

    def action_clear(self) -> None:
        self.search.value, self.search.display = "", False
        self.screen.remove_class("verdict")
        self.listing.focus()

    def action_sort(self, step: int) -> None:
        fields = ["name", *(column.field for column in columns(self.survey, is_tight=True))]
        now = fields.index(self.listing.sort) if self.listing.sort in fields else 0
        self.listing.sort = fields[(now + step) % len(fields)]
        self.listing.descending = self.listing.sort not in ("name", "dtype", "min")  # the extreme first
        self.listing.show(self.listing.root)

    def action_reverse(self) -> None:
        self.listing.descending = not self.listing.descending
        self.listing.show(self.listing.root)

    def action_flatten(self) -> None:
        self.is_flat = not self.is_flat
        self._list()

    def action_verdict(self) -> None:
        self.screen.toggle_class("verdict")
