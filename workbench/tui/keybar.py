"""The footer. Unlike Textual's, it keeps help and quit in view on a narrow screen."""

from collections.abc import Iterator

from rich.text import Text
from textual.binding import Binding

from workbench.tui.canvas import Canvas, Line, clickable, spread
from workbench.views.palette import Palette

ALWAYS_SHOWN = ("help", "quit", "back")


def key_of(binding: Binding) -> str:
    return binding.key_display or binding.key


def hint(binding: Binding, palette: Palette) -> Text:
    text = Text.assemble(
        (key_of(binding), f"bold {palette.orange}"), " ", (binding.description, palette.muted)
    )
    return clickable(text, f"app.simulate_key({binding.key!r})")


class KeyBar(Canvas):
    IS_BAR = True

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self.show())

    def draw(self, width: int, height: int) -> Iterator[Line]:
        active = [active.binding for active in self.screen.active_bindings.values() if active.binding.show]
        hints = {binding.description: hint(binding, self.palette) for binding in reversed(active)}
        names = list(dict.fromkeys(binding.description for binding in active))
        right, left = Text("  ").join(hints[name] for name in names if name in ALWAYS_SHOWN), Text()
        for name in names:
            if (
                name not in ALWAYS_SHOWN
                and left.cell_len + hints[name].cell_len + right.cell_len + 2 <= width
            ):
                left.append_text(hints[name]).append("  ")
        left.rstrip()
        yield spread(left, right, width)
