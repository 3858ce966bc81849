"""What the dashboard's widgets are made of: lines of text, drawn only when they are seen."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

from rich.console import RenderableType
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.geometry import Region, Size
from textual.scroll_view import ScrollView
from textual.strip import Strip
from textual.widget import Widget

from workbench.tui.themes import PALETTES
from workbench.tui.watched import Watched
from workbench.views.palette import DARK, Palette
from workbench.views.plot import style_of

Line = Text | list[Segment]


def clickable(text: Text, action: str) -> Text:
    text.stylize(Style(meta={"@click": action}))
    return text


def spread(left: Text, right: Text, width: int) -> Text:
    """One line with `right` at its end. It is `left` that is cut."""
    left = left.copy()
    left.truncate(max(width - right.cell_len - 2, 1), overflow="ellipsis", pad=True)
    return Text.assemble(left, "  ", right)


class Drawn(Widget):
    ALLOW_SELECT = False
    IS_BAR = False
    _shown_at = Size()
    _titles: object = None

    def __init__(self, watched: Watched, **options: Any) -> None:
        super().__init__(**options)
        self.watched, self.auto_links = watched, False

    @property
    def palette(self) -> Palette:
        return PALETTES.get(self.app.theme, DARK)

    def show(self) -> None:
        """Draw it again from what is watched, unless it is hidden."""
        self._shown_at = self.size
        if self.size.width > 2 and self.size.height:
            self.redraw(*self.size)

    def redraw(self, width: int, height: int) -> None:
        raise NotImplementedError

    def stamp(self) -> object:
        """Changes when something that it shows has, other than the metrics and the status."""

    def on_resize(self) -> None:
        if self.size != self._shown_at:  # a scroll bar that comes or goes sends one too
            self.show()

    def entitle(self, title: Text, subtitle: Text | None = None) -> None:
        if (titles := (title.markup, subtitle and subtitle.markup)) != self._titles:
            self._titles, self.border_title, self.border_subtitle = titles, title, subtitle or None

    def lines_of(self, renderable: RenderableType, width: int) -> list[list[Segment]]:
        console = self.app.console
        return console.render_lines(renderable, console.options.update_width(max(width, 1)).reset_height())

    def notice(self, message: str, width: int, height: int) -> list[Line]:
        """In the middle of a widget that has nothing to show."""
        lines = self.lines_of(Text(message, self.palette.muted, justify="center"), width)
        return [*[Text()] * ((height - len(lines)) // 2), *lines]

    def strip(self, line: Line, width: int, background: str | None = None) -> Strip:
        if isinstance(line, Text):
            text = Text.assemble(line)  # its own style becomes a span
            text.expand_tabs(4)
            text.truncate(width, overflow="ellipsis")
            line = list(text.render(self.app.console))
        palette = self.palette  # not `rich_style`, which is worked out anew each time
        style = style_of(palette.text, background or (palette.surface if self.IS_BAR else palette.background))
        return Strip(line).adjust_cell_length(width).apply_style(style)


class Canvas(Drawn):
    _strips: Sequence[Strip] = ()

    def draw(self, width: int, height: int) -> Iterable[Line]:
        raise NotImplementedError

    def redraw(self, width: int, height: int) -> None:
        strips = [self.strip(line, width) for line in self.draw(width, height)]
        strips += [self.strip([], width)] * (height - len(strips))
        changed = [
            y for y, (new, old) in enumerate(zip_longest(strips, self._strips)) if not old or new != old
        ]
        self._strips = strips
        if changed:
            self.refresh(Region(0, changed[0], width, changed[-1] - changed[0] + 1))

    def render_line(self, y: int) -> Strip:
        return self._strips[y] if y < len(self._strips) else self.strip([], self.size.width)


class Pager(Drawn, ScrollView, can_focus=True):
    """A canvas that is as tall as its lines, and scrolls."""

    lines: Sequence[Any] = ()
    _seen: Sequence[Strip] = ()

    def draw(self, width: int, height: int) -> Sequence[Any]:
        raise NotImplementedError

    def line(self, index: int) -> Line:
        return self.lines[index]

    @property
    def width(self) -> int:
        return self.size.width - self.styles.scrollbar_size_vertical - 1

    def redraw(self, width: int, height: int) -> None:
        self.lines = self.draw(self.width, height)
        self.resize_to(len(self.lines))

    def resize_to(self, height: int) -> None:
        """Called when the lines are new. Nothing is sent to the terminal if those in view look the same."""
        if height != self.virtual_size.height:
            self.virtual_size = Size(0, height)
            self.refresh(layout=True)
        seen = [self.render_line(y) for y in range(self.size.height)]
        if seen != self._seen:
            self._seen = seen
            self.refresh()

    def render_line(self, y: int) -> Strip:
        index = self.scroll_offset.y + y
        return self.strip(self.line(index) if index < len(self.lines) else [], self.size.width)
