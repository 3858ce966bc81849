"""A view of the dashboard, and the line in which it is searched."""

from typing import Any, ClassVar

from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.widgets import Input

from workbench.tui.canvas import Drawn
from workbench.tui.watched import Watched


class Pane(Vertical, inherit_bindings=False):
    def __init__(self, watched: Watched, **options: Any) -> None:
        super().__init__(**options)
        self.watched = watched

    def watch_has_focus(self, _has_focus: bool) -> None:
        """No style depends on it, and Textual would restyle every child."""

    def show(self) -> None:
        for widget in self.query(Drawn):
            widget.show()

    def stamp(self) -> object:
        return [widget.stamp() for widget in self.query(Drawn)]

    def take_focus(self) -> None:
        self.screen.set_focus(next((each for each in self.query(Drawn) if each.can_focus), self), False)


class Searchable(Pane):
    """Its `compose` yields `self.search`, whose value its widgets look for."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("slash", "search", "search", key_display="/", tooltip="Show only what matches"),
        Binding("escape", "clear", "clear", key_display="esc", tooltip="Clear the search"),
    ]

    def __init__(self, watched: Watched, **options: Any) -> None:
        super().__init__(watched, **options)
        self.search = Input(placeholder="Type to search; Enter keeps it, Esc clears it", compact=True)
        self.search.display = self.search.cursor_blink = False

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "clear" or self.search.display

    def action_search(self) -> None:
        self.search.display = True
        self.screen.set_focus(self.search)  # at once, or the letters that follow would be taken for keys

    def action_clear(self) -> None:
        self.search.value = ""
        self.on_input_submitted()

    def on_input_changed(self) -> None:
        self.show()

    def on_input_submitted(self) -> None:
        self.search.display = bool(self.search.value)
        self.take_focus()
