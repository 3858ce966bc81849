"""The base classes of the dashboard's views. A pane is a container of drawn widgets, with keys of its own."""

from typing import Any, ClassVar

from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.widgets import Input

from workbench.tui.canvas import DrawnWidget
from workbench.tui.watched import WatchedRuns

SEARCH = Binding("slash", "search", "search", key_display="/", tooltip="Show only what matches")


class Pane(Vertical, inherit_bindings=False):
    """One view, which fills the screen between the bars."""

    def __init__(self, watched: WatchedRuns, **options: Any) -> None:
        super().__init__(**options)
        self.watched = watched

    def watch_has_focus(self, _has_focus: bool) -> None:
        """Do nothing. Textual would restyle every child, though no style depends on a pane's focus."""

    def show(self) -> None:
        """Draw all of the pane's widgets again."""
        for widget in self.query(DrawnWidget):
            widget.show()

    def change_key(self) -> object:
        """Return a value that changes when any of the pane's widgets needs drawing again."""
        return [widget.change_key() for widget in self.query(DrawnWidget)]

    def take_focus(self) -> None:
        """Give the focus to the first widget that can have it, or else to the pane itself."""
        target = next((widget for widget in self.query(DrawnWidget) if widget.can_focus), self)
        self.screen.set_focus(target, scroll_visible=False)


class SearchablePane(Pane):
    """A pane with a search line. A subclass yields `self.search` from `compose`, and filters by its value."""

    BINDINGS: ClassVar[list[BindingType]] = [
        SEARCH,
        Binding("escape", "clear", "clear", key_display="esc", tooltip="Clear the search"),
    ]

    def __init__(self, watched: WatchedRuns, **options: Any) -> None:
        super().__init__(watched, **options)
        self.search = Input(placeholder="Type to search; Enter keeps it, Esc clears it", compact=True)
        self.search.display = False
        self.search.cursor_blink = False

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "clear" or self.search.display

    def action_search(self) -> None:
        """Open the search line."""
        self.search.display = True
        # `search.focus()` would take effect later, and the letters typed meanwhile would be taken for keys.
        self.screen.set_focus(self.search)

    def action_clear(self) -> None:
        """Empty and close the search line."""
        self.search.value = ""
        self.on_input_submitted()

    def on_input_changed(self) -> None:
        self.show()

    def on_input_submitted(self) -> None:
        self.search.display = bool(self.search.value)
        self.take_focus()
