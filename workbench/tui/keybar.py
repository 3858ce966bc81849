"""The footer that lists the keys. Unlike Textual's own, it keeps help and quit in view on a narrow screen."""

from collections.abc import Iterator

from rich.text import Text
from textual.binding import Binding

from workbench.tui.canvas import Canvas, Line, clickable, left_and_right
from workbench.views.palette import Palette

ALWAYS_SHOWN = ("help", "quit", "back")
"""The descriptions of the keys that stay at the right end."""


def key_label(binding: Binding) -> str:
    """Return how a binding's key is written for the user."""
    return binding.key_display or binding.key


def hint(binding: Binding, palette: Palette) -> Text:
    """Write a key and what it does. A click on the text presses the key."""
    key = key_label(binding), f"bold {palette.orange}"
    text = Text.assemble(key, " ", (binding.description, palette.muted))
    return clickable(text, f"app.simulate_key({binding.key!r})")


class KeyBar(Canvas):
    """The bar at the bottom of a screen, with as many of the active keys as fit."""

    IS_BAR = True

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self.show())

    def draw(self, width: int, height: int) -> Iterator[Line]:
        hints: dict[str, Text] = {}
        for active in self.screen.active_bindings.values():
            binding = active.binding
            if binding.show and binding.description not in hints:  # Textual lists "a,b" as two bindings
                hints[binding.description] = hint(binding, self.palette)
        right = Text("  ").join(text for description, text in hints.items() if description in ALWAYS_SHOWN)
        left = Text()
        for description, text in hints.items():
            fits = left.cell_len + text.cell_len + right.cell_len + 2 <= width
            if fits and description not in ALWAYS_SHOWN:
                left.append_text(text).append("  ")
        left.rstrip()
        yield left_and_right(left, right, width)
